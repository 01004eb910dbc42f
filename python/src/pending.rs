//! Waiting for an operation that has been started.

use std::sync::Arc;

use bluefog_core::Handle;
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::{communicator, exception};
use crate::memory::Memory;
use crate::waiter::Program;

/// An operation in flight.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Pending {
    job: Arc<bluefog_core::Job>,
    /// Taken out while a thread uses it, and for good once it has given its result.
    handle: Mutex<Option<Handle>>,
}

impl Pending {
    pub fn new(job: Arc<bluefog_core::Job>, handle: Handle) -> Self {
        Self { job, handle: Mutex::new(Some(handle)) }
    }

    fn take(&self) -> PyResult<Handle> {
        let handle = self.handle.lock().take();
        handle.ok_or_else(|| {
            PyValueError::new_err(
                "this handle has been waited for already; each gives its result once",
            )
        })
    }
}

#[pymethods]
impl Pending {
    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        let (communicator, handle) = (communicator(&self.job)?, self.take()?);
        let is_done = py.detach(|| communicator.poll(&handle));
        *self.handle.lock() = Some(handle);
        Ok(is_done)
    }

    /// After Ctrl-C the operation goes on, and can be waited for again.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<Memory>> {
        let (communicator, handle) = (communicator(&self.job)?, self.take()?);
        py.detach(|| match communicator.wait_checking(&handle, &mut Program) {
            Ok(()) => Ok(self.job.wait(handle).map_err(exception)?.map(Memory::of_tensor)),
            Err(interruption) => {
                *self.handle.lock() = Some(handle);
                Err(interruption)
            }
        })
    }

    /// Waits only until the device's current stream is sure to see the result. Returns true if the
    /// operation is still running then; otherwise `wait` returns at once.
    fn hand_over(&self, py: Python<'_>, device: &Device) -> PyResult<bool> {
        let (communicator, stream) = (communicator(&self.job)?, device.stream(py)?);
        let handle = self.take()?;
        let handed = py.detach(|| communicator.hand_over_checking(&handle, stream, &mut Program));
        let is_running = !handle.is_done();
        *self.handle.lock() = Some(handle);
        handed.map(|()| is_running)
    }

    /// As `abandon`, but to gossip on the peers this rank is merely absent.
    fn withdraw(&self, py: Python<'_>) -> PyResult<()> {
        let (communicator, handle) = (communicator(&self.job)?, self.take()?);
        py.detach(|| communicator.withdraw(handle));
        Ok(())
    }

    /// Ends the operation, unless it has been waited for.
    fn abandon(&self, py: Python<'_>) {
        if let (Ok(communicator), Ok(handle)) = (communicator(&self.job), self.take()) {
            py.detach(|| communicator.abandon(handle));
        }
    }
}
