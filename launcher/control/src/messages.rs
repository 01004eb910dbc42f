//! What a control connection can be for, and the messages between bfrun and a rank's library.

use std::net::SocketAddr;
use std::time::Duration;

use bluefog_membership::{Change, Incarnation, Terms, ViewNumber};
use serde::{Deserialize, Serialize};

use crate::progress::Progress;

/// The number of a process within its job, from 0.
pub type Rank = usize;

/// What a connection is for, which decides what follows the handshake.
///
/// Input and output have connections of their own, so that a slow reader of bfrun's output never
/// delays a message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// From the process that wraps a rank. bfrun sends it orders, and it sends back reports.
    Wrapper,
    /// The rank's output follows, as plain bytes.
    Output(Stream),
    /// bfrun's stdin follows, as plain bytes.
    Input,
    /// Nothing follows.
    Notice(Notice),
    /// From the library in a rank. bfrun sends a [`Greeting`], and then each [`Loss`]. The rank
    /// sends [`Update`]s.
    Member {
        /// The process that has called `bf.init()`.
        pid: i32,
    },
    /// From the library in a rank, as it starts. The messages of [`meeting`](crate::meeting) follow.
    Meeting,
    /// From bfrun's agent on a host, which sends reports. When it closes, the job is over.
    Agent,
}

/// One of a process's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// What bfrun tells the library in a rank, before that joins the job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    /// For a job that may lose ranks.
    pub terms: Option<Terms>,
    /// What the job's newcomers must know.
    pub secret: String,
    /// Where to ask for a rank, if the job is running already.
    pub contacts: Vec<SocketAddr>,
    /// Whether it takes the place of a lost rank, which the job may have yet to remove.
    pub is_replacement: bool,
}

/// From the library in a rank, on its lasting connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Update {
    /// It lives.
    Heartbeat(Heartbeat),
    /// The members have agreed on this. Each of them tells its bfrun.
    News(News),
}

/// What the members of a job that may lose ranks have agreed on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct News {
    /// The number of the latest view.
    pub view: ViewNumber,
    /// Its members.
    pub members: Vec<(Rank, Incarnation)>,
    /// Where a newcomer can ask for a rank.
    pub contacts: Vec<SocketAddr>,
    /// What has led there, unless the rank has only just started.
    pub change: Option<Change>,
}

/// A rank's periodic sign of life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// How long the rank may be silent before bfrun evicts it. `None` is for ever.
    pub timeout: Option<Duration>,
    /// `None` if the rank does not count its calls.
    pub progress: Option<Progress>,
}

/// A rank that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// Its number.
    pub rank: Rank,
    /// Its process, if that has failed and had said which it is.
    pub incarnation: Option<Incarnation>,
    /// As in "rank 2 was killed by SIGKILL".
    pub reason: String,
}

/// What the library inside a rank can tell bfrun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// In a job that may lose ranks, this process has this rank. A newcomer's is the job's choice.
    Joined(Rank, Incarnation),
    /// This rank has handed over its part of the model, and will exit.
    Left,
    /// So many ranks have wanted to leave that all have stopped, and will exit.
    Stopped,
    /// The job has gone on without this rank.
    Evicted,
    /// This rank has connected to all the others, so from now on they can do without it.
    Ready,
    /// This rank has waited for all others to end. An exit without this notice is a failure.
    Finished,
    /// A call on this rank has timed out, and that peer is the one that held it up.
    Stalled(Rank),
    /// This rank got an error because that peer had ended. If this rank then fails, bfrun waits up
    /// to 2 s for a rank that sent no such notice to fail too, and names that one as the cause.
    LostPeer(Rank),
    /// This rank has an uncaught exception and is about to exit, but may block. Unless it exits
    /// within the grace period, bfrun kills it.
    Failing,
    /// Takes back an earlier `Stalled` or `LostPeer`: the program has handled that error.
    Recovered,
    /// This rank is exiting, and this is the exact count of its calls.
    Progress(Progress),
}
