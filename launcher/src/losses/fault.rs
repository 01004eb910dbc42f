//! The ways in which a rank can be lost or make the job fail.

use std::time::Duration;

use bluefog_control::Rank;
use signal_hook::consts::{SIGKILL, SIGTERM};

use crate::diagnosis::{Diagnose, Diagnosis};
use crate::process::Exit;
use crate::words::counted;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("rank {0} {1}")]
    Failed(Rank, Exit),
    /// It has yet to exit.
    #[error("rank {0} raised an exception")]
    Raised(Rank),
    /// bfrun had to kill it.
    #[error("rank {0} raised an exception and did not exit")]
    Stuck(Rank),
    #[error("rank {rank} froze: it gave no sign of life for {:.1} s", silence.as_secs_f32())]
    Frozen { rank: Rank, silence: Duration },
    #[error("rank {0} exited with code 0, but without waiting for the others")]
    Vanished(Rank),
    #[error("rank {rank} exited without calling bf.init()")]
    NoInit { rank: Rank, waiting: Rank },
    /// `rank` has failed only because of `peer`, which has not. No `exit` if it was slow to end.
    #[error("rank {peer} {} rank {rank} waiting for a call", if *is_stall { "kept" } else { "left" })]
    Followed { peer: Rank, is_stall: bool, rank: Rank, exit: Option<Exit> },
    #[error("the process that watched rank {0} was killed")]
    WrapperKilled(Rank),
    /// A loss that the members have found, and describe so.
    #[error("{reason}")]
    Reported { rank: Rank, reason: String },
    #[error("rank {0} left after SIGTERM")]
    Left(Rank),
    #[error("the job was stopped by SIGTERM, since too few ranks would have been left")]
    Stopped,
    #[error("a newcomer {0} before it had a rank")]
    Unranked(Exit),
    #[error("lost contact with {host}")]
    HostLost { host: String, first_rank: Rank },
    /// A loss under `--min-np`, after which this other rank made a call that needs the lost one.
    #[error("{0}")]
    Needed(Box<Fault>, Rank),
    /// A loss that leaves fewer ranks than `--min-np`.
    #[error("{loss}")]
    TooFew { loss: Box<Fault>, left: usize, least: usize },
    /// A loss under `--min-np`, after which the other ranks had nothing left to do together.
    #[error("{0}")]
    LostAtEnd(Box<Fault>),
    /// The loss of the last rank that this bfrun watches, in a job that has others.
    #[error("{0}")]
    NoneLeft(Box<Fault>),
}

impl Fault {
    /// The rank that the fault is about.
    pub fn rank(&self) -> Option<Rank> {
        use Fault::*;
        match self {
            Failed(rank, _) | Raised(rank) | Stuck(rank) | Vanished(rank) => Some(*rank),
            WrapperKilled(rank) | Left(rank) | Reported { rank, .. } | Frozen { rank, .. } => {
                Some(*rank)
            }
            NoInit { rank, .. } | Followed { peer: rank, .. } => Some(*rank),
            Needed(loss, _) | TooFew { loss, .. } | LostAtEnd(loss) | NoneLeft(loss) => loss.rank(),
            HostLost { .. } | Stopped | Unranked(_) => None,
        }
    }

    /// For a verdict of `root_cause`, which knows the failed process only by its slot.
    pub(super) fn renumbered(mut self, rank_in: impl Fn(Rank) -> Rank) -> Self {
        if let Self::Failed(rank, _) | Self::Raised(rank) | Self::Followed { rank, .. } = &mut self
        {
            *rank = rank_in(*rank);
        }
        self
    }

    /// The rank whose end the others should hear of.
    pub(super) fn dead_rank(&self) -> Option<Rank> {
        match *self {
            Self::Followed { rank, .. } | Self::HostLost { first_rank: rank, .. } => Some(rank),
            Self::NoInit { .. } => None, // The others are still starting, when they hear nothing.
            _ => self.rank(),
        }
    }
}

impl Diagnose for Fault {
    fn diagnose(&self) -> Diagnosis {
        let error = Diagnosis::new(self);
        match self {
            Self::Failed(rank, exit @ Exit::Signal(SIGKILL)) => error
                .hint(format!("rank {rank} may have run out of memory; `dmesg` would say so"))
                .exit_code(exit.code()),
            Self::Failed(_, exit) | Self::Unranked(exit) => error.exit_code(exit.code()),
            Self::Left(_) | Self::Stopped => error.exit_code(Exit::Signal(SIGTERM).code()),
            Self::NoneLeft(loss) => {
                loss.diagnose().cause("this bfrun has no rank left; the job's others may go on")
            }
            Self::Vanished(_) => {
                error.hint("end a rank by returning or by sys.exit(), not os._exit()")
            }
            Self::NoInit { waiting, .. } => error
                .cause(format!("rank {waiting} has called it, and it waits for every rank"))
                .hint("call bf.init() on every rank before any exits"),
            Self::Followed { is_stall, rank, exit, .. } => {
                let ended = exit.map_or("raised an exception".into(), |exit| exit.to_string());
                let error = error.exit_code(exit.map_or(1, Exit::code));
                match is_stall {
                    true => error.cause(format!(
                        "rank {rank} gave up, and {ended}; its StallError says more"
                    )),
                    false => error
                        .cause(format!("it had ended or left the call, so rank {rank} {ended}"))
                        .hint(
                            "a rank that runs out of data before the others should call bf.join()",
                        ),
                }
            }
            Self::HostLost { .. } => {
                error.hint("the host or its network may be down; `bfrun doctor` checks both")
            }
            Self::Needed(loss, by) => error
                .cause(format!("rank {by} made a call that cannot do without it"))
                .exit_code(loss.diagnose().exit_code),
            Self::TooFew { loss, left, least } => {
                let left = counted(*left, "rank");
                let cause = format!("that leaves {left}, but the job needs {least} (--min-np)");
                loss.diagnose().cause(cause)
            }
            Self::LostAtEnd(loss) => loss.diagnose().cause(
                "the other ranks trained no further, so its last work, such as a final save, may \
                be missing",
            ),
            _ => error,
        }
    }
}
