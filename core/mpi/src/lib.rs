//! All use of MPI: introducing the ranks that `mpirun` started, and the link between hosts.
//!
//! No other crate links against MPI itself.

mod calls;
mod flow;
mod link;
mod session;

pub use link::MpiLink;
pub use session::{MpiError, Ranks, Session};
