//! Why the ranks cannot be given hosts.

use std::io;
use std::path::PathBuf;

use super::list::BadEntry;
use crate::diagnosis::{Diagnose, Diagnosis};
use crate::words::{bytes, counted};

/// Enough for a line of 64 bytes for each rank of the largest job.
pub const HOSTFILE_LIMIT: u64 = 4 << 20;

pub type Result<T> = std::result::Result<T, HostError>;

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("cannot use {:?} in -H", .0.text)]
    List(BadEntry),
    #[error("cannot use line {} of {}: {:?}", entry.number, path.display(), entry.text)]
    Line { path: PathBuf, entry: BadEntry },
    #[error("cannot read the hostfile {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("the hostfile {} is longer than {}", .0.display(), bytes(HOSTFILE_LIMIT))]
    TooLong(PathBuf),
    #[error("{0} names no host")]
    Empty(String),
    #[error("cannot place {ranks} ranks")]
    TooFewSlots { ranks: usize, slots: usize },
    #[error("cannot read Slurm's allocation")]
    Slurm { variable: String, value: String },
    #[error("srun has started {0} copies of bfrun")]
    Copies(usize),
    #[error("another launcher has started {0} copies of bfrun (WORLD_SIZE={0})")]
    Pods(usize),
}

impl Diagnose for HostError {
    fn diagnose(&self) -> Diagnosis {
        const HOSTFILE: &str =
            "a hostfile has one host on each line: `a`, `a:4`, `a 4` or `a slots=4`";
        let error = Diagnosis::new(self).exit_code(2);
        match self {
            Self::List(entry) => {
                error.cause(&entry.reason).hint("a list looks like `-H a:4,me@b:4,[fd00::3]:2`")
            }
            Self::Line { entry, .. } => error.cause(&entry.reason).hint(HOSTFILE),
            Self::Unreadable { source, .. } => error.cause(source).hint(HOSTFILE),
            Self::Empty(_) | Self::TooLong(_) => error.hint(HOSTFILE),
            Self::TooFewSlots { slots, .. } => error
                .cause(format!("the hosts offer {}", counted(*slots, "slot")))
                .hint(format!("add a host, give one more slots (`a:4`), or pass `-np {slots}`")),
            Self::Slurm { variable, value } => {
                error.cause(format!("{variable} is {value:?}")).hint("name the hosts with -H")
            }
            Self::Copies(_) => {
                error.cause("each would start a job of its own on the whole allocation").hint(
                    "run bfrun once, without srun; for a separate job in each task, pass \
                    `-H localhost:N`",
                )
            }
            Self::Pods(_) => {
                error.cause("each would start a job of its own, and train alone").hint(
                    "run bfrun once, and name the hosts or pods in -H; for a separate job in each, \
                pass `-H localhost:N`",
                )
            }
        }
    }
}
