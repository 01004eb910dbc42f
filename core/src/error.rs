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
    /// Rank 0 and this other rank differ in how the job may lose and gain ranks.
    #[error("rank 0 and rank {0} differ in BLUEFOG_MIN_NP, BLUEFOG_MAX_NP or BLUEFOG_PORT")]
    Terms(usize),
    /// MPI ends a job that loses a rank.
    #[error("a job that MPI has started cannot lose ranks; unset BLUEFOG_MIN_NP")]
    SurvivalUnderMpi,
    /// A running job has not answered a newcomer.
    #[error(transparent)]
    Contact(#[from] bluefog_consensus::ClientError),
    /// It has answered, but gives no rank.
    #[error(transparent)]
    Refused(#[from] bluefog_consensus::Refusal),
    /// The job's port cannot be opened on this host.
    #[error("cannot take newcomers at port {port}: {source}")]
    Port {
        /// Its number.
        port: u16,
        /// The system's answer.
        source: io::Error,
    },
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
