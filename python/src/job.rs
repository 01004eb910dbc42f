//! Running operations. Every call into the engine releases the GIL.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bluefog_control::{Call, Member, Notice, notify};
use bluefog_core::{Cause, Communicator, GpuSettings, Outcome, Rank, Region, Span, Transport, ops};
use parking_lot::Mutex;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::errors::exception;
use crate::exit;
use crate::membership::MembershipView;
use crate::memory::Memory;
use crate::operation::Operation;
use crate::pending::Pending;
use crate::stats::flatten;
use crate::timeline::Timeline;
use crate::waiter::Program;

/// This process's membership of its job. Make one at most; it lasts until the process ends.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Job {
    job: Arc<bluefog_core::Job>,
    member: Option<Member>,
    /// The number of the view that the program has adopted.
    view: AtomicU64,
    timeline: Mutex<Option<Py<Timeline>>>,
}

impl Job {
    pub fn region(&self, len: usize) -> PyResult<Region> {
        let region = communicator(&self.job)?.pool().allocate(len);
        region.map_err(|error| {
            PyMemoryError::new_err(format!("cannot allocate {len} bytes: {error}"))
        })
    }

    /// Ctrl-C abandons the operation, which has let go of its tensors on any return.
    pub fn run_now(&self, py: Python<'_>, operation: bluefog_core::Operation) -> PyResult<Outcome> {
        let communicator = communicator(&self.job)?;
        let (operation, _span) = self.prepare(py, operation)?;
        py.detach(|| communicator.run_checking(operation, &mut Program))?.map_err(exception)
    }

    /// The span lasts while the caller is in the call.
    fn prepare(
        &self,
        py: Python<'_>,
        operation: bluefog_core::Operation,
    ) -> PyResult<(bluefog_core::Operation, Option<Span>)> {
        exit::count_call(self.member.as_ref(), operation.kind());
        let thread = if operation.matches_by_order() { thread_label(py)? } else { 0 };
        let operation = operation.in_view(self.view.load(Ordering::Relaxed)).on_thread(thread);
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

fn thread_label(py: Python<'_>) -> PyResult<u32> {
    static LABEL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LABEL.import(py, "bluefog._threads", "label_for_call")?.call0()?.extract()
}

pub fn communicator(job: &bluefog_core::Job) -> PyResult<&Communicator> {
    if job.communicator().is_forked() {
        return Err(PyRuntimeError::new_err(
            "a forked process, such as a DataLoader worker, cannot communicate; only the rank itself can",
        ));
    }
    Ok(job.communicator())
}

/// `None` for infinity.
fn duration(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok()
}

#[pymethods]
impl Job {
    #[new]
    fn new(py: Python<'_>, force_mpi: bool, timeout: f64) -> PyResult<Self> {
        let transport = if force_mpi { Transport::Mpi } else { Transport::Auto };
        let member = py.detach(|| Member::attach(duration(timeout)));
        let member = member
            .map_err(|error| PyRuntimeError::new_err(format!("cannot reach bfrun: {error}")))?;
        let job = py.detach(|| bluefog_core::Job::join(transport));
        let job = job.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
        exit::leave_at_exit(job.clone());
        if let Some(member) = &member {
            let hearer = job.clone();
            job.communicator().set_survival(member.survives);
            if member.survives {
                exit::report_calls_at_exit(job.clone(), member.calls.clone());
            }
            job.on_finishing(|| notify(Notice::Finished));
            member
                .listen(move |loss| hearer.communicator().declare_lost(loss.rank, &loss.reason))?;
            py.detach(|| notify(Notice::Ready));
        }
        Ok(Self { job, member, view: AtomicU64::new(0), timeline: Mutex::default() })
    }

    /// Whether the job goes on after a loss.
    #[getter]
    fn survives(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.survives)
    }

    /// The latest view. Later calls count as made in it.
    fn adopt_view(&self) -> PyResult<MembershipView> {
        let view = communicator(&self.job)?.view();
        self.view.store(view.number(), Ordering::Relaxed);
        Ok(MembershipView(view))
    }

    /// The other ranks that are known to wait in `join`.
    fn joined(&self) -> PyResult<Vec<Rank>> {
        Ok(communicator(&self.job)?.joined())
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let communicator = communicator(&self.job)?;
        flatten(py, &py.detach(|| communicator.stats()))
    }

    /// Notes an optimizer's step, so that bfrun can tell training from a program's last calls.
    fn count_step(&self) {
        self.member.iter().for_each(|member| member.calls.count(Call::Training));
    }

    /// In seconds.
    fn set_timeout(&self, timeout: f64) {
        self.job.communicator().set_timeout(duration(timeout));
        self.member.iter().for_each(|member| member.set_timeout(duration(timeout)));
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

    /// Where later operations are recorded, and the counters until that timeline's `end`.
    fn set_timeline(&self, py: Python<'_>, timeline: Option<Py<Timeline>>) {
        if let (Some(timeline), Ok(communicator)) = (&timeline, communicator(&self.job)) {
            let timeline = &timeline.get().0;
            py.detach(|| timeline.follow(communicator));
        }
        let _earlier = std::mem::replace(&mut *self.timeline.lock(), timeline);
    }

    /// `by_host` names the operations that keep off NCCL, and `timeout` is in seconds.
    fn set_gpu_settings(&self, nccl_library: Option<PathBuf>, by_host: Vec<String>, timeout: f64) {
        let timeout = duration(timeout);
        self.job.communicator().set_gpu_settings(GpuSettings { nccl_library, by_host, timeout });
    }

    #[getter]
    fn has_refused_nccl(&self) -> bool {
        self.job.communicator().has_refused_nccl()
    }

    /// Waits until no GPU has work of ours, for at most a second more than `limit` seconds.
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
        Ok(self.run_now(py, operation.take(name)?)?.map(Memory::of_tensor))
    }

    /// Bad arguments raise here; other errors at `wait`.
    fn start(
        &self,
        py: Python<'_>,
        operation: &Operation,
        name: Option<&str>,
    ) -> PyResult<Pending> {
        let communicator = communicator(&self.job)?;
        let (operation, _span) = self.prepare(py, operation.take(name)?)?;
        let handle = py.detach(|| communicator.start(operation));
        match handle.error().filter(|error| error.cause() == Cause::Arguments) {
            Some(error) => Err(exception(error)),
            None => Ok(Pending::new(self.job.clone(), handle)),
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

    /// Returns how often the job has resumed, or `None` if `aborts` no longer gives `notes`.
    fn resume(&self, py: Python<'_>, notes: Vec<String>) -> PyResult<Option<u64>> {
        let communicator = communicator(&self.job)?;
        Ok(py.detach(|| communicator.resume(&notes)))
    }

    fn next_epoch(&self, py: Python<'_>) {
        if let Ok(communicator) = communicator(&self.job) {
            py.detach(|| communicator.next_epoch());
        }
    }
}
