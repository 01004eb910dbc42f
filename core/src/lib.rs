//! The runtime of bluefog-rs: gossip and collectives between processes, with no coordinator.
//!
//! This crate gives the engine (`bluefog-engine`) its threads, its clock, its links and its GPUs,
//! and is the only one that a Rust program needs.
//!
//! A process joins its [`Job`], builds an [`Operation`] with a function of [`ops`], and gives it
//! to the [`Communicator`]. Here threads stand in for processes:
//!
//! ```
//! use bluefog_core::ops::{self, Operands, Weights};
//! use bluefog_core::{Communicator, Tensor};
//!
//! std::thread::scope(|threads| {
//!     for comm in Communicator::local(2).unwrap() {
//!         threads.spawn(move || {
//!             let (x, peer) = (Tensor::from(vec![comm.rank() as f32]), 1 - comm.rank());
//!             let mut weights = Weights { own: 0.5, ..Weights::default() };
//!             weights.sources.push((peer, 0.5));
//!             weights.destinations.push((peer, 1.0));
//!             let x = comm.run(ops::neighbor_allreduce(Operands::in_place(x), weights)).unwrap();
//!             assert_eq!(x.unwrap().to_vec(), Some(vec![0.5f32]));
//!         });
//!     }
//! });
//! ```

mod communicator;
mod connect;
mod error;
mod exit;
mod fork;
mod job;
mod members;
mod mpi_rendezvous;
pub mod simulation;
mod supervisor;
mod timeline;

pub use bluefog_consensus::{ClientError, Refusal};
pub use bluefog_cuda::{GpuSettings, Nccl};
pub use bluefog_engine::wire::{Abort, MAX_DIMENSIONS, MAX_IN_FLIGHT, MAX_NAME};
pub use bluefog_engine::{
    Cause, Diagnosis, Error, Fault, Form, Handle, Kind, Operation, Outcome, PeerStats, Signature,
    Stats,
};
pub use bluefog_membership as membership;
pub use bluefog_membership::{Machines, Rank, Subgroup, View, ViewNumber};
pub use bluefog_rendezvous as rendezvous;
pub use bluefog_tensor::{
    Codec, CodecError, DType, Device, Element, Heard, Pool, Region, Shape, Stream, Tensor, Trackers,
};
pub use bluefog_trace::Ending;
pub use communicator::{Communicator, Waiter};
pub use connect::Transport;
pub use error::SetupError;
pub use job::{Job, Peers, Start};
pub use members::{Members, Rerun, Reservation, Survival};
pub use supervisor::{OnLoss, Report, Supervisor};
pub use timeline::{Span, Timeline};

/// The operations: each function builds an [`Operation`] that has not been started.
pub mod ops {
    pub use bluefog_cuda::{add_on_gpu, echo_by_nccl, encode_on_gpu};
    pub use bluefog_engine::ops::*;
}
