//! Running operations. Every call into the engine releases the GIL.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bluefog_core::{
    Cause, Communicator, Error, GpuSettings, Handle, Outcome, Rank, Region, Span, Transport, ops,
};
use bluefog_launcher::{Notice, notify};
use parking_lot::Mutex;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::exception;
use crate::exit;
use crate::memory::Memory;
use crate::operation::Operation;
use crate::timeline::Timeline;

/// This process's membership of its job. Make one at most; it lasts until the process ends.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Job {
    job: Arc<bluefog_core::Job>,
    timeline: Mutex<Option<Py<Timeline>>>,
}

impl Job {
    pub fn region(&self, len: usize) -> PyResult<Region> {
        let region = communicator(&self.job)?.pool().allocate(len);
        region.map_err(|error| {
            PyMemoryError::new_err(format!("cannot allocate {len} bytes: {error}"))
        })
    }

    /// The span lasts while the caller is in the call.
    fn prepare(
        &self,
        operation: &Operation,
        name: Option<&str>,
    ) -> PyResult<(bluefog_core::Operation, Option<Span>)> {
        let operation = operation.take(name)?;
        Ok(match self.timeline.lock().as_ref() {
            Some(timeline) => {
                let by_nccl = self.job.communicator().would_use_nccl(&operation);
                let (operation, span) =
                    timeline.get().trace(operation, if by_nccl { "NCCL" } else { "MPI" });
                (operation, Some(span))
            }
            None => (operation, None),
        })
    }
}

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
        py.detach(|| notify(Notice::Joining));
        let job = py.detach(|| bluefog_core::Job::join(transport));
        let job = job.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
        exit::leave_at_exit(job.clone());
        Ok(Self { job, timeline: Mutex::default() })
    }

    #[getter]
    fn rank(&self) -> Rank {
        self.job.communicator().rank()
    }

    /// For each rank, the lowest rank of its host.
    #[getter]
    fn hosts(&self) -> Vec<Rank> {
        self.job.hosts().to_vec()
    }

    /// Where later operations are recorded.
    fn set_timeline(&self, timeline: Option<Py<Timeline>>) {
        let _earlier = std::mem::replace(&mut *self.timeline.lock(), timeline);
    }

    /// `by_host` names the operations that keep off NCCL, and `timeout` is in seconds.
    fn set_gpu_settings(&self, nccl_library: Option<PathBuf>, by_host: Vec<String>, timeout: f64) {
        let timeout = Duration::try_from_secs_f64(timeout).ok();
        self.job.communicator().set_gpu_settings(GpuSettings { nccl_library, by_host, timeout });
    }

    #[getter]
    fn has_refused_nccl(&self) -> bool {
        self.job.communicator().has_refused_nccl()
    }

    /// Waits, for at most so many seconds, until no GPU has work of ours.
    fn drain_gpus(&self, py: Python<'_>, limit: u64) {
        if let Ok(communicator) = communicator(&self.job) {
            py.detach(|| communicator.drain_gpus(Duration::from_secs(limit)));
        }
    }

    /// Recycled memory with arbitrary contents.
    fn allocate(&self, len: usize) -> PyResult<Memory> {
        self.region(len).map(Memory::of_bytes)
    }

    /// Ctrl-C abandons the operation.
    fn run(
        &self,
        py: Python<'_>,
        operation: &Operation,
        name: Option<&str>,
    ) -> PyResult<Option<Memory>> {
        let communicator = communicator(&self.job)?;
        let (operation, _span) = self.prepare(operation, name)?;
        py.detach(|| convert(communicator.run_checking(operation, check_signals)?))
    }

    /// Bad arguments raise here; other errors at `wait`.
    fn start(
        &self,
        py: Python<'_>,
        operation: &Operation,
        name: Option<&str>,
    ) -> PyResult<Pending> {
        let communicator = communicator(&self.job)?;
        let (operation, _span) = self.prepare(operation, name)?;
        let handle = py.detach(|| communicator.start(operation));
        match handle.error().filter(|error| error.cause() == Cause::Arguments) {
            Some(error) => Err(exception(error)),
            None => Ok(Pending { job: self.job.clone(), handle: Mutex::new(Some(handle)) }),
        }
    }

    /// Takes the place of a call whose arguments were refused, and tells the peers why.
    /// `edges` are the sources and destinations of a call that counts on those.
    #[pyo3(signature = (reason, name, edges=None))]
    fn refuse(
        &self,
        py: Python<'_>,
        reason: String,
        name: Option<&str>,
        edges: Option<(Vec<Rank>, Vec<Rank>)>,
    ) {
        let operation = match edges {
            Some((sources, destinations)) => ops::refused_on_edges(reason, &sources, &destinations),
            None => ops::refused(reason),
        };
        if let Ok(communicator) = communicator(&self.job) {
            py.detach(|| communicator.start(operation.named(name)));
        }
    }

    /// Fails every rank's calls until it resumes.
    fn abort(&self, py: Python<'_>, reason: &str, note: &str) -> PyResult<()> {
        let communicator = communicator(&self.job)?;
        py.detach(|| communicator.abort(reason, note));
        Ok(())
    }

    /// The notes of the aborts since this rank last resumed.
    fn aborts(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let communicator = communicator(&self.job)?;
        Ok(py.detach(|| communicator.aborts()).into_iter().map(|abort| abort.note).collect())
    }

    /// Returns how often the job has resumed.
    fn resume(&self, py: Python<'_>) -> PyResult<u64> {
        let communicator = communicator(&self.job)?;
        Ok(py.detach(|| communicator.resume()))
    }

    fn next_epoch(&self, py: Python<'_>) {
        if let Ok(communicator) = communicator(&self.job) {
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

    /// Waits only until the device's current stream is sure to see the result. Returns true if the
    /// operation is still running then; otherwise `wait` returns at once.
    fn hand_over(&self, py: Python<'_>, device: &Device) -> PyResult<bool> {
        let (communicator, stream) = (communicator(&self.job)?, device.stream(py)?);
        let handle = self.take()?;
        let handed = py.detach(|| communicator.hand_over_checking(&handle, stream, check_signals));
        let is_running = !handle.is_done();
        *self.handle.lock() = Some(handle);
        handed.map(|()| is_running)
    }

    /// Ends the operation, unless it has been waited for.
    fn abandon(&self, py: Python<'_>) {
        if let (Ok(communicator), Ok(handle)) = (communicator(&self.job), self.take()) {
            py.detach(|| communicator.abandon(handle));
        }
    }
}
