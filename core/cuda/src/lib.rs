//! CUDA tensors for the engine: it implements the engine's device traits with NCCL, staging
//! through host memory, and kernels that sum and compress. docs/gpu.md gives the rules.
//!
//! Neither the driver nor NCCL is loaded before an operation has a CUDA tensor.
//!
//! | Layer | Files |
//! |---|---|
//! | The engine's traits | `backend.rs` for a rank, `call.rs` for a call, `payloads.rs` for an exchange |
//! | Which edges use NCCL, and in what order | `connect.rs`, `route.rs`, `launch_queue.rs`, `fallback.rs` |
//! | The work that each route takes | `transfers.rs`, `collective.rs`, `staging.rs`, `coding.rs` |
//! | The thread of each GPU | `work.rs`, `worker.rs`, `pacing.rs`, `communicator.rs`, `pool.rs` |
//! | NVIDIA's libraries | `libcuda.rs`, `driver.rs`, `nccl.rs`, `group.rs`, `kernel.rs` |

mod backend;
mod call;
mod coding;
mod collective;
mod communicator;
mod connect;
mod connection;
mod driver;
mod fallback;
mod group;
mod kernel;
mod launch_queue;
mod libcuda;
mod nccl;
mod pacing;
mod payloads;
mod pool;
mod route;
mod staging;
mod transfers;
mod work;
mod worker;

pub use backend::Cuda;
pub use coding::{add_on_gpu, encode_on_gpu};
pub use connect::echo_by_nccl;
pub use connection::GpuSettings;
pub use nccl::Nccl;
