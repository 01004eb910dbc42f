//! Running operations. Every call into the engine releases the GIL.

use std::sync::Arc;

use bluefog_core::{Cause, Communicator, Error, Handle, Outcome, Rank, Transport, ops};
use parking_lot::Mutex;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::exit;
use crate::memory::Memory;
use crate::operation::Operation;

/// This process's membership of its job. Make one at most; it lasts until the process ends.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Job(Arc<bluefog_core::Job>);

fn communicator(job: &bluefog_core::Job) -> PyResult<&Communicator> {
    if job.communicator().is_forked() {
        return Err(PyRuntimeError::new_err(
            "a forked process, such as a DataLoader worker, cannot communicate; only the rank itself can",
        ));
    }
    Ok(job.communicator())
}

/// Runs on the waiting caller's own thread.
fn check_signals() -> PyResult<()> {
    Python::attach(|py| py.check_signals())
}

fn convert(result: Result<Outcome, Error>) -> PyResult<Option<Memory>> {
    Ok(result.map_err(exception)?.map(Memory::of_tensor))
}

#[pymethods]
impl Job {
    #[new]
    fn new(py: Python<'_>, force_mpi: bool) -> PyResult<Self> {
        let transport = if force_mpi { Transport::Mpi } else { Transport::Auto };
        let job = py.detach(|| bluefog_core::Job::join(transport));
        let job = job.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
        exit::leave_at_exit(job.clone());
        Ok(Self(job))
    }

    #[getter]
    fn rank(&self) -> Rank {
        self.0.communicator().rank()
    }

    /// For each rank, the lowest rank of its host.
    #[getter]
    fn hosts(&self) -> Vec<Rank> {
        self.0.hosts().to_vec()
    }

    /// Recycled memory with arbitrary contents.
    fn allocate(&self, len: usize) -> PyResult<Memory> {
        let region = communicator(&self.0)?.pool().allocate(len);
        region.map(Memory::of_bytes).map_err(|error| {
            PyMemoryError::new_err(format!("cannot allocate {len} bytes: {error}"))
        })
    }

    /// Ctrl-C abandons the operation.
    fn run(
        &self,
        py: Python<'_>,
        operation: &Operation,
        name: Option<&str>,
    ) -> PyResult<Option<Memory>> {
        let (communicator, operation) = (communicator(&self.0)?, operation.take(name)?);
        py.detach(|| convert(communicator.run_checking(operation, check_signals)?))
    }

    /// Bad arguments raise here; other errors at `wait`.
    fn start(
        &self,
        py: Python<'_>,
        operation: &Operation,
        name: Option<&str>,
    ) -> PyResult<Pending> {
        let (communicator, operation) = (communicator(&self.0)?, operation.take(name)?);
        let handle = py.detach(|| communicator.start(operation));
        match handle.error().filter(|error| error.cause() == Cause::Arguments) {
            Some(error) => Err(exception(error)),
            None => Ok(Pending { job: self.0.clone(), handle: Mutex::new(Some(handle)) }),
        }
    }

    /// Takes the place of a call whose arguments were refused, and tells the peers why.
    fn refuse(&self, py: Python<'_>, reason: String, name: Option<&str>) {
        if let Ok(communicator) = communicator(&self.0) {
            py.detach(|| communicator.start(ops::refused(reason).named(name)));
        }
    }

    fn next_epoch(&self, py: Python<'_>) {
        if let Ok(communicator) = communicator(&self.0) {
            py.detach(|| communicator.next_epoch());
        }
    }
}

/// An operation in flight.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Pending {
    job: Arc<bluefog_core::Job>,
    /// Taken out while a thread uses it, and for good once it has given its result.
    handle: Mutex<Option<Handle>>,
}

impl Pending {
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
        py.detach(|| match communicator.wait_checking(&handle, check_signals) {
            Ok(()) => convert(communicator.wait(handle)),
            Err(interruption) => {
                *self.handle.lock() = Some(handle);
                Err(interruption)
            }
        })
    }

    /// Ends the operation, unless it has been waited for.
    fn abandon(&self, py: Python<'_>) {
        if let (Ok(communicator), Ok(handle)) = (communicator(&self.job), self.take()) {
            py.detach(|| communicator.abandon(handle));
        }
    }
}
