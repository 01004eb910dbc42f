//! `bluefog._native`: converts between Python and the Rust crates, and does nothing else.

mod codec;
mod device;
mod dlpack;
mod errors;

mod job;
mod logging;
mod membership;
mod memory;
mod operation;
mod pending;
mod plain;
mod stats;
mod timeline;
mod topology;
mod waiter;
mod window;

use pyo3::prelude::*;

/// How many this process can use, given its affinity and its container's quota.
#[pyfunction]
fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("RECYCLED", bluefog_core::Pool::THRESHOLD)?;
    module.add_class::<codec::Codec>()?;
    module.add_class::<device::Device>()?;
    module.add_class::<job::Job>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<membership::MembershipView>()?;
    module.add_class::<memory::DType>()?;
    module.add_class::<memory::Memory>()?;
    module.add_class::<memory::View>()?;
    module.add_class::<operation::Machines>()?;
    module.add_class::<operation::Operation>()?;
    module.add_class::<operation::Weights>()?;
    module.add_class::<plain::PlainTensors>()?;
    module.add_class::<timeline::Span>()?;
    module.add_class::<timeline::Timeline>()?;
    module.add_class::<window::PushSum>()?;
    module.add_class::<window::Reading>()?;
    module.add_class::<window::Window>()?;
    module.add_function(wrap_pyfunction!(cores, module)?)?;
    module.add_function(wrap_pyfunction!(device::find_nccl, module)?)?;
    module.add_function(wrap_pyfunction!(job::announce_failure, module)?)?;
    module.add_function(wrap_pyfunction!(logging::set_logging, module)?)?;
    topology::register(module)
}
