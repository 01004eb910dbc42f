//! What the runtime needs of the program that starts the ranks and watches over them.

use std::io;
use std::time::Duration;

use bluefog_membership::{Change, Incarnation, State};

use crate::{Cause, Kind, Rank, Survival, ViewNumber};

/// Takes a rank whose process has ended, that process if it has failed, and the reason in words.
pub type OnLoss = Box<dyn Fn(Rank, Option<Incarnation>, &str) + Send>;

/// Watches a job from outside, as bfrun does. It sees processes end, and learns from the ranks'
/// reports which of them caused a failure. It sends the rank's heartbeats, if it needs any.
pub trait Supervisor: Send + Sync {
    /// How the job may lose and gain ranks, if it may.
    fn survival(&self) -> Option<Survival>;

    /// From now on, calls `on_loss` for each rank that ends. In a job without [`Survival`] that
    /// fails this rank's calls. In any other it only spares the ranks from finding out themselves.
    fn watch(&self, on_loss: OnLoss) -> io::Result<()>;

    /// Sets how long this rank may be frozen before the supervisor should kill it.
    fn set_timeout(&self, timeout: Option<Duration>);

    /// Hears what this rank does. It comes with every call, so it must be quick.
    fn report(&self, report: Report);

    /// Hears what the ranks have agreed on: first the `state` alone, and then after each change.
    fn follow(&self, state: &State, change: Option<&Change>);
}

/// What a rank tells its [`Supervisor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// In a job with [`Survival`], it has this rank, and is this process.
    Joined(Rank, Incarnation),
    /// It has connected to all ranks.
    Ready,
    /// Its program starts a call.
    Call(Kind),
    /// Its program has taken a step of training, which may have made no call.
    Step,
    /// This view has admitted newcomers, which have made none of the earlier calls.
    Admission(ViewNumber),
    /// Its program is about to get an error with this cause.
    Failure(Cause),
    /// It has handed over its part of the model, and will exit.
    Left,
    /// So many ranks have wanted to leave that all have stopped, and will exit.
    Stopped,
    /// The job has gone on without it.
    Evicted,
    /// Its process is exiting, with any status.
    Exiting,
    /// All ranks have ended their programs.
    Finished,
}
