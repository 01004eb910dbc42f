//! A framework's GPUs, and the streams on them that an operation must follow.
#![allow(unsafe_code)]

use std::path::PathBuf;

use bluefog_core::{Nccl, Operation, Stream};
use pyo3::prelude::*;

/// A GPU. Whoever makes one vouches that `stream()` gives the handle of the `CUstream` on which the
/// calling thread now puts its work there. `has_other_nccl()` says whether the program may be using
/// a NCCL communicator of its own.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Device {
    #[pyo3(get)]
    pub index: bluefog_core::Device,
    stream: Py<PyAny>,
    has_other_nccl: Py<PyAny>,
}

#[pymethods]
impl Device {
    #[new]
    fn new(index: bluefog_core::Device, stream: Py<PyAny>, has_other_nccl: Py<PyAny>) -> Self {
        Self { index, stream, has_other_nccl }
    }
}

impl Device {
    pub fn stream(&self, py: Python<'_>) -> PyResult<Stream> {
        let handle = self.stream.call0(py)?.extract(py)?;
        // SAFETY: it is the thread's current stream, and is used before the thread can leave it.
        Ok(unsafe { Stream::from_raw(handle) })
    }
}

/// Makes an operation follow the current stream of each of `devices`.
pub fn following<'a>(
    py: Python<'_>,
    operation: Operation,
    devices: impl IntoIterator<Item = &'a Py<Device>>,
) -> PyResult<Operation> {
    devices.into_iter().map(Py::get).try_fold(operation, |operation, device| {
        let operation = operation.after(device.index, device.stream(py)?);
        let is_ordered = device.has_other_nccl.call0(py)?.is_truthy(py)?;
        Ok(if is_ordered { operation.ordered() } else { operation })
    })
}

/// The version and path of the NCCL that would be used, if there is one. CUDA is left alone.
#[pyfunction]
pub fn find_nccl(py: Python<'_>, path: Option<PathBuf>) -> Option<String> {
    py.detach(|| Nccl::load(path.as_deref())).ok().map(|nccl| nccl.to_string())
}
