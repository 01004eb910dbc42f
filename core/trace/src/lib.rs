//! The format of a timeline: the file that each rank writes, and that `bfrun report` reads.
//!
//! A timeline is a JSON array in Chrome's trace format, with one [`Event`] on each line. Viewers
//! such as Perfetto show its [`Mark`]s. The other events are metadata, which viewers skip and the
//! report sums up. All times are in microseconds.
//!
//! Files of every [`FORMAT`] so far must stay readable. `tests/timelines/` has samples.

mod read;
mod records;
mod write;

pub use read::parse;
pub use records::{
    ClockSample, Consensus, Counters, Ending, Event, FORMAT, Header, Mark, PeerCounters, Rank,
};
pub use write::{CLOSING, opening};
