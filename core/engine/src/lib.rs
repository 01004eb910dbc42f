//! The protocol: it matches the calls of different ranks, with no coordinator, and moves and sums
//! their data.
//!
//! The [`Engine`] has no thread, does no I/O and never waits. Its owner gives it a [`Link`] to the
//! other ranks, starts an [`Operation`] from [`ops`], and calls [`Engine::progress`] until the
//! operation's [`Handle`] is done. Tensors on a GPU go through the traits of `device.rs`.
//!
//! | Term | Meaning |
//! |---|---|
//! | call | One use of an operation by one rank. The engine runs it as a *task*. |
//! | key | The name of a call on the wire. Ranks that make the same calls derive the same keys. |
//! | epoch | A stretch of the program in which calls are counted. A new one zeroes the counts. |
//! | exchange | One step of a call: sends, receives and a weighted sum that advance together. |
//! | edge | One peer's part in an exchange. |
//! | header | What each end of an edge sends first: its call's signature, and what it sends and expects. |
//! | credit | How many bytes a receiver lets a sender send ahead. |
//! | drain | `bf.join()`: the rank makes no more calls in this epoch, and waits for the others. |
//! | absent | Lost or draining. |
#![forbid(unsafe_code)]

mod abort;
mod backend;
mod call;
mod call_log;
mod clock_samples;
mod credit;
mod deadlock;
mod device;
mod diagnosis;
mod edge;
mod engine;
mod error;
mod exchange;
mod handle;
mod link;
mod local;
mod meter;
mod operation;
pub mod ops;
mod outbox;
mod signature;
mod stamp;
mod state;
mod task;
mod tasks;
mod transfer;
mod validate;
pub mod wire;

pub use backend::DeviceBackend;
pub use bluefog_membership::Rank;
pub use call::{Call, Outcome, RankContext};
pub use clock_samples::{Clock, ClockSample, ClockSamples};
pub use device::{Collective, DeviceCall, DeviceFuture, DevicePayloads, Peers};
pub use diagnosis::Diagnosis;
pub use edge::{Edge, Incoming, Outgoing};
pub use engine::{Engine, LAST_EPOCH};
pub use error::{Cause, Error, Fault};
pub use exchange::{DeviceWork, Next, Sink, Sum};
pub use handle::Handle;
pub use link::{Broken, Frame, Limits, Link};
pub use meter::{Meter, PeerStats, Stats};
pub use operation::Operation;
pub use ops::group::Group;
pub use ops::header_allgather::{Entries, header_allgather};
pub use ops::operands::into_tensors;
pub use signature::{Form, Kind, Signature};
