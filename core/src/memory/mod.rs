//! Tensors, the memory behind them, and the pool that recycles it.

mod pool;
mod region;
mod tensor;

pub use pool::Pool;
pub use region::Region;
pub use tensor::{Shape, Tensor};
