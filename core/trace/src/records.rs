//! What a timeline's lines say. The names and order of the fields are the stored format.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// The version of the format, as each [`Header`] gives it.
pub const FORMAT: u32 = 1;

/// The number of a process within its job, from 0.
pub type Rank = usize;

pub(crate) const HEADER: &str = "bluefog_job";
pub(crate) const COUNTERS: &str = "bluefog_counters";
pub(crate) const CONSENSUS: &str = "bluefog_consensus";
pub(crate) const ENDING: &str = "bluefog_ending";

/// One line of a timeline, apart from its time and rank.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)] // Each variant's type describes it.
pub enum Event<'a> {
    Mark(Mark<'a>),
    Header(Header),
    Counters(Counters),
    Consensus(Consensus),
    Ending(Ending),
}

/// The beginning or the end of an activity.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark<'a> {
    /// `B` and `E` for an activity that nests within its thread; `b` and `e` for one that overlaps.
    pub phase: char,
    /// The activity's name.
    pub name: Cow<'a, str>,
    /// The name of the tensor that it concerns, which may be empty.
    pub tensor: Cow<'a, str>,
    /// The thread that began it, counted from 1.
    pub thread: u64,
    /// The same at both ends of the activity.
    pub id: u64,
}

/// A file's first event. A later format may lack any field but `format`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// See [`FORMAT`].
    pub format: u32,
    /// The rank that wrote the file. It is stored as the line's process id.
    #[serde(skip)]
    pub rank: Rank,
    /// The number of ranks in the job, when the file was begun.
    pub size: usize,
    /// Any text that is the same in all files of one job, and differs between jobs.
    pub job: String,
    /// The name of the rank's host.
    pub host: String,
}

/// What a rank's counters have gained since its previous `Counters`. Storing gains means that a
/// file which is cut short loses only its end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// The operations that were started.
    pub calls: u64,
    /// The time spent outside the library.
    pub computing: f64,
    /// The time spent in calls while data moved.
    pub transferring: f64,
    /// The time spent in calls that a peer had yet to make.
    pub waiting: f64,
    /// Only the peers whose counters have changed.
    pub peers: Vec<PeerCounters>,
    /// The calls from which the report aligns the ranks' clocks.
    #[serde(rename = "meetings")]
    pub clock_samples: Vec<ClockSample>,
    /// The ranks that this one has learned to be lost, each with the reason.
    pub losses: Vec<(Rank, String)>,
    /// The ranks that it has seen admitted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arrivals: Vec<Rank>,
}

/// A peer, the bytes sent to it, the bytes received from it, and the time spent waiting for it.
pub type PeerCounters = (Rank, u64, u64, f64);

/// A peer, an id that both ends give one call between them, how long ago this rank sent its header
/// for that call, and how long ago it had the peer's header too.
pub type ClockSample = (Rank, u64, f64, f64);

/// How far the ranks' models are apart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consensus {
    /// A distance that is not finite is read back as `None`.
    pub distance: Option<f64>,
}

/// How a rank ended. The timeline of a rank that was killed just stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "ending", rename_all = "lowercase")]
pub enum Ending {
    /// The program has come to its end, or has left the job.
    Finished,
    /// It is exiting because of an error.
    Failed,
}
