//! What the runtime needs of the program that starts the ranks and watches over them.

use std::io;
use std::time::Duration;

use crate::{Cause, Kind, Rank};

/// Takes a lost rank, and the reason in words.
pub type OnLoss = Box<dyn Fn(Rank, &str) + Send>;

/// Watches a job from outside, as bfrun does. It decides when a rank is lost, and learns from the
/// ranks' reports which of them caused a failure. It sends the rank's heartbeats, if it needs any.
pub trait Supervisor: Send + Sync {
    /// Whether the job goes on after a loss. It must be the same on all ranks.
    fn survives(&self) -> bool;

    /// From now on, calls `on_loss` for each loss. All ranks must get the same losses in the same
    /// order, each only once that rank can no longer run.
    fn watch(&self, on_loss: OnLoss) -> io::Result<()>;

    /// Sets how long this rank may be frozen before it counts as lost.
    fn set_timeout(&self, timeout: Option<Duration>);

    /// Hears what this rank does. It comes with every call, so it must be quick.
    fn report(&self, report: Report);
}

/// What a rank tells its [`Supervisor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// It has connected to all ranks.
    Ready,
    /// Its program starts a call.
    Call(Kind),
    /// Its program has taken a step of training, which may have made no call.
    Step,
    /// Its program is about to get an error with this cause.
    Failure(Cause),
    /// Its process is exiting, with any status.
    Exiting,
    /// All ranks have ended their programs.
    Finished,
}
