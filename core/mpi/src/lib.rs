//! All use of MPI: introducing the ranks that `mpirun` started, and the link between hosts.
//!
//! This crate does not link against MPI. [`Session::start`] loads Open MPI and then
//! `bluefog-mpi-plugin`, which makes the calls, so a program needs neither until then.

mod calls;
mod error;
mod flow;
mod link;
mod plugin;
mod ranks;
mod session;

pub use error::MpiError;
pub use link::MpiLink;
pub use ranks::Ranks;
pub use session::Session;
