//! Tensors, the memory behind them, and the pool that recycles it.

mod pool;
mod region;
mod shelf;
mod tensor;

pub use pool::Pool;
pub use region::Region;
pub(crate) use shelf::{Shelf, capacity_for};
pub use tensor::{Shape, Tensor};
