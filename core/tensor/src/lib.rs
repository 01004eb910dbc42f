//! Tensors as raw memory, and the arithmetic on them that needs no other rank.
//!
//! A [`Tensor`] is a [`Region`] of bytes with a [`DType`] and a shape. [`mix()`] computes weighted
//! sums, a [`Codec`] compresses, and the [`Pool`] recycles memory. The unsafe code that touches
//! tensors lives here, so that the engine needs none.

mod codec;
mod device;
mod dtype;
mod finite;
mod free_list;
mod mix;
mod pool;
mod region;
mod rows;
mod stores;
mod tensor;
mod trackers;

pub use codec::{Codec, CodecError};
pub use device::{Device, Stream};
pub use dtype::{DType, Element};
pub use free_list::{FreeList, capacity_for};
pub use mix::{Operand, Terms, factored, mix};
pub use pool::Pool;
pub use region::{Alias, Region};
pub use stores::Stores;
pub use tensor::{Shape, Tensor};
pub use trackers::{Heard, Trackers};
