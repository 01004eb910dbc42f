//! Why a process could not join its job.

use std::io;

use bluefog_mpi::MpiError;

/// Why a process could not join its job.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// MPI cannot be used.
    #[error(transparent)]
    Mpi(#[from] MpiError),
    /// The MPI link was asked for in a job that MPI has not started.
    #[error("the MPI link needs a job that `bfrun --mpi` or mpirun has started")]
    NoMpi,
    /// The ranks have not met.
    #[error(transparent)]
    Rendezvous(#[from] bluefog_rendezvous::Error),
    /// The system refused a resource.
    #[error("cannot {action}: {source}")]
    System {
        /// What was tried.
        action: &'static str,
        /// The system's answer.
        source: io::Error,
    },
}

impl SetupError {
    /// For `map_err`.
    pub(crate) fn during(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |source| Self::System { action, source }
    }
}
