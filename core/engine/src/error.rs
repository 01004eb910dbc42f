//! Why an operation failed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Rank, Signature};

/// What went wrong. It reads the same at every rank, and travels to the peers that it affects.
/// The communicator stays usable after each, though a peer that has ended or is cut off stays so.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Fault {
    #[error("rank {} called {}, but rank {} called {}", .0[0].0, .0[0].1, .0[1].0, .0[1].1)]
    Calls(Box<[(Rank, Signature); 2]>),
    #[error(
        "rank {sender} sends to rank {receiver}, but rank {receiver} does not receive from rank {sender} in this call"
    )]
    NotReceived { sender: Rank, receiver: Rank },
    #[error(
        "rank {receiver} receives from rank {sender}, but rank {sender} does not send to rank {receiver} in this call"
    )]
    NotSent { sender: Rank, receiver: Rank },
    /// Two ranks cut the same tensor differently.
    #[error("rank {sender} sends {sent} bytes, but rank {receiver} expects {expected}")]
    Length { sender: Rank, sent: usize, receiver: Rank, expected: usize },
    #[error("rank {rank} rejected its arguments to this call: {reason}")]
    Rejected { rank: Rank, reason: String },
    #[error("rank {rank} no longer has this window")]
    NoWindow { rank: Rank },
    /// A rank stopped waiting, as after Ctrl-C.
    #[error("rank {rank} was interrupted in this call")]
    Abandoned { rank: Rank },
    /// A rank's program failed, and aborted the calls of all.
    #[error("rank {rank} has failed: {reason}")]
    Aborted { rank: Rank, reason: String },
    #[error("rank {rank} has shut down or ended without making this call")]
    Ended { rank: Rank },
    #[error("the link to rank {rank} failed: {reason}")]
    Link { rank: Rank, reason: String },
    /// A GPU's driver, or the library that connects GPUs, failed.
    #[error("the GPU work of rank {rank} failed: {reason}")]
    Device { rank: Rank, reason: String },
    /// A rank has died, and the job does not survive that. The reason names it.
    #[error("{reason}")]
    Lost { rank: Rank, reason: String },
    /// A wait has lasted too long, or could never end. `rank` is the one to look at.
    #[error("{reason}")]
    Stall { rank: Option<Rank>, reason: String },
    #[error("this call needs rank {rank}, which has joined or been lost")]
    Needed { rank: Rank },
    /// A rank has called `join`. Operations go on without it, as after the next three.
    #[error("rank {rank} has joined")]
    Draining { rank: Rank },
    /// A rank has died, and the job survives.
    #[error("rank {rank} has been lost")]
    Absent { rank: Rank },
    /// An edge is in the graph of only one end, since they have heard of different losses.
    #[error("the ranks have heard of different losses")]
    OtherView,
    /// A peer has started the collective again with fewer members.
    #[error("the members of this call have changed")]
    Restarted,
    /// A peer has completed the collective, and so will not start it again.
    #[error("a peer has completed this call with other members")]
    Finished,
    /// A rank has stopped waiting for this one, which goes on without it.
    #[error("rank {rank} has not waited for this call")]
    Withdrawn { rank: Rank },
}

impl Fault {
    /// Whether it only means that a peer takes no part.
    pub fn is_absence(&self) -> bool {
        matches!(
            self,
            Self::Draining { .. } | Self::Absent { .. } | Self::OtherView | Self::Withdrawn { .. }
        )
    }

    /// Lower rank first, so that both ends say the same.
    pub(crate) fn calls(a: (Rank, &Signature), b: (Rank, &Signature)) -> Self {
        let sides = if a.0 < b.0 { [a, b] } else { [b, a] };
        Self::Calls(Box::new(sides.map(|(rank, signature)| (rank, signature.clone()))))
    }
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This rank's arguments.
    Arguments,
    /// Ranks disagree about the call.
    Mismatch,
    /// This peer is no longer in the call.
    PeerLost(Rank),
    /// A wait was given up, because of this rank if that is known.
    Stall(Option<Rank>),
    /// Work on a GPU, on any rank.
    Device,
}

/// A failed operation, as one rank saw it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct Error {
    /// The operation, with its name if it has one.
    pub operation: String,
    /// The rank that reports.
    pub rank: Rank,
    /// What went wrong.
    pub fault: Fault,
    /// After a GPU's failure: this rank's peers, and its devices and their libraries.
    pub context: Option<Box<str>>,
}

impl Error {
    /// The broad cause.
    pub fn cause(&self) -> Cause {
        match self.fault {
            Fault::Rejected { rank, .. } if rank == self.rank => Cause::Arguments,
            Fault::Abandoned { rank }
            | Fault::Aborted { rank, .. }
            | Fault::Ended { rank }
            | Fault::Lost { rank, .. }
            | Fault::Needed { rank }
            | Fault::Draining { rank }
            | Fault::Absent { rank }
            | Fault::Withdrawn { rank }
            | Fault::Link { rank, .. } => Cause::PeerLost(rank),
            Fault::Stall { rank, .. } => Cause::Stall(rank),
            Fault::Device { .. } => Cause::Device,
            _ => Cause::Mismatch,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on rank {}: ", self.operation, self.rank)?;
        match &self.fault {
            Fault::Rejected { rank, reason } if *rank == self.rank => f.write_str(reason)?,
            fault => fault.fmt(f)?,
        }
        self.context.iter().try_for_each(|context| write!(f, " [{context}]"))
    }
}
