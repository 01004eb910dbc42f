//! Graphs and schedules. `bluefog.topology` wraps these classes.

mod convert;
mod dynamic;
mod graph;
mod schedule;
mod watched;

pub use dynamic::PeerRounds;
pub use graph::Graph;
pub use schedule::Schedule;
