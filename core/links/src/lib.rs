//! Links carry the engine's messages between ranks: in order for each pair, and without blocking.
//!
//! A new link is a module here that implements [`bluefog_engine::Link`] and passes
//! [`contract::check`]. The runtime then gives it to [`route`]. The MPI link is in `bluefog-mpi`,
//! so that this crate builds without MPI.

pub mod contract;
mod doorbell;
mod router;
mod shm;
mod simulated;
mod tcp;

pub use doorbell::{Armed, Doorbell, Doorbells, SharedDoorbells};
pub use router::{Links, route};
pub use shm::{MemorySocket, ShmLink};
pub use simulated::{Network, Sent, SimulatedLink, Traffic};
pub use tcp::TcpLink;
