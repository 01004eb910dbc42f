//! The engine of bluefog-rs: gossip and collectives between processes, with no coordinator.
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

mod codec;
mod communicator;
mod dtype;
mod engine;
mod error;
mod gpu;
mod job;
mod lineage;
mod link;

mod memory;
mod mix;
pub mod ops;
mod signature;
pub mod simulation;
mod timeline;
mod wire;

pub use bluefog_membership::{Machines, Rank, View, ViewNumber};
pub use codec::{Codec, CodecError};
pub use communicator::{Communicator, Waiter};
pub use dtype::{DType, Element};
pub use engine::{Abort, Diagnosis, Handle, Operation, Outcome, PeerStats, Stats};
pub use error::{Cause, Error, Fault, SetupError};
pub use gpu::{Device, GpuSettings, Nccl, Stream};
pub use job::{Job, Transport};
pub use memory::{Pool, Region, Shape, Tensor};
pub use signature::{Form, Kind, Signature};
pub use timeline::{Ending, Span, Timeline};
pub use wire::{MAX_DIMENSIONS, MAX_IN_FLIGHT, MAX_NAME};
