//! Running operations. Every call into the engine releases the GIL.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bluefog_core::membership::Position;
use bluefog_core::{GpuSettings, Outcome, Peers, Rank, Region, Start, Subgroup, Transport, ops};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict};

use crate::errors::{communicator, exception};
use crate::membership::{Members, MembershipView};
use crate::memory::Memory;
use crate::operation::Operation;
use crate::pending::Pending;
use crate::rendezvous::{Rendezvous, has_signal_raised, setup_exception};
use crate::start::{Launcher, Limits, Reservation, duration, survival};
use crate::stats::flatten;
use crate::timeline::Timeline;
use crate::waiter::Program;

/// This process's part in its job. Make one at most; it lasts until the process ends.
///
/// One from `subgroup` makes its calls in that subgroup, and numbers the ranks as that does.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Job(Arc<bluefog_core::Job>, Option<Arc<Subgroup>>);

impl From<Arc<bluefog_core::Job>> for Job {
    fn from(job: Arc<bluefog_core::Job>) -> Self {
        Self(job, None)
    }
}

impl Job {
    fn placed(&self, operation: bluefog_core::Operation) -> bluefog_core::Operation {
        match &self.1 {
            Some(group) => operation.in_subgroup(group.clone()),
            None => operation,
        }
    }

    /// `None` for a rank outside the subgroup.
    fn number_of(&self, rank: Rank) -> Option<Rank> {
        self.1.as_ref().map_or(Some(rank), |group| group.rank_of(rank))
    }

    pub fn region(&self, len: usize) -> PyResult<Region> {
        let region = communicator(&self.0)?.pool().allocate(len);
        region.map_err(|error| {
            PyMemoryError::new_err(format!("cannot allocate {len} bytes: {error}"))
        })
    }

    /// Ctrl-C abandons the operation, which has let go of its tensors on any return.
    pub fn run_now(&self, py: Python<'_>, operation: bluefog_core::Operation) -> PyResult<Outcome> {
        let operation = self.prepare(py, operation)?;
        py.detach(|| self.0.run_checking(operation, &mut Program))?.map_err(exception)
    }

    /// Checks that this process may make calls, and labels the call with its Python thread.
    fn prepare(
        &self,
        py: Python<'_>,
        operation: bluefog_core::Operation,
    ) -> PyResult<bluefog_core::Operation> {
        static LABEL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        communicator(&self.0)?;
        let operation = self.placed(operation);
        if !operation.matches_by_order() {
            return Ok(operation);
        }
        let label = LABEL.import(py, "bluefog._threads", "label_for_call")?.call0()?.extract()?;
        Ok(operation.on_thread(label))
    }
}

/// Who the other ranks are: those of a rendezvous or a running job, or whether a launcher knows.
#[derive(FromPyObject)]
enum Others<'py> {
    Met(PyRef<'py, Rendezvous>),
    Running(PyRef<'py, Reservation>),
    OfLauncher(bool),
}

#[pymethods]
impl Job {
    /// `times` are the timeout and the eviction timeout, in seconds.
    #[new]
    fn new(
        others: Others<'_>,
        launcher: Option<&Launcher>,
        transport: &str,
        times: (f64, f64),
        limits: Option<Limits>,
        secret: Bound<'_, PyBytes>,
        network: Option<IpAddr>,
    ) -> PyResult<Self> {
        let (py, secret) = (secret.py(), secret.as_bytes().to_vec());
        let transport = match transport {
            "mpi" => Transport::Mpi,
            "tcp" => Transport::Tcp,
            _ => Transport::Auto,
        };
        let peers = match others {
            Others::Met(it) => it.met.lock().take().map(Peers::Met),
            Others::Running(it) => it.0.lock().take().map(|it| Peers::Running(it.into())),
            Others::OfLauncher(true) => Some(Peers::OfLauncher),
            Others::OfLauncher(false) => Some(Peers::None),
        };
        let start = Start {
            transport,
            peers: peers
                .ok_or_else(|| PyRuntimeError::new_err("these ranks have a job already"))?,
            timeout: duration(times.0),
            eviction: duration(times.1),
            is_interrupted: Some(Box::new(has_signal_raised)),
            survival: limits.map(|limits| survival(limits, secret.clone())),
            secret,
            network,
            supervisor: launcher.and_then(|it| it.supervisor.lock().take()),
        };
        let job = py.detach(|| bluefog_core::Job::join_with(start));
        let job = job.map_err(|error| setup_exception(py, error))?;
        // The tensors of unfinished calls outlive the interpreter, since we hold references to them.
        job.clone().leave_at_exit();
        Ok(job.into())
    }

    /// `None` unless this process is among the `ranks`, which are ranks in the job. `number` tells
    /// apart subgroups that have the same ones.
    fn subgroup(&self, ranks: Vec<Rank>, number: u64) -> Option<Self> {
        let (group, communicator) = (Subgroup::new(ranks, number), self.0.communicator());
        let fits = group.ranks().iter().all(|&rank| rank < communicator.size());
        let is_member = fits && group.rank_of(communicator.rank()).is_some();
        is_member.then(|| Self(self.0.clone(), Some(group.into())))
    }

    /// Whether the job goes on after a loss.
    #[getter]
    fn survives(&self) -> bool {
        self.0.communicator().survives()
    }

    /// What an exit with status 0 does, for a process that will skip the exit handlers.
    fn leave(&self, py: Python<'_>) {
        py.detach(|| self.0.leave());
    }

    /// `None` unless the ranks agree on their members by a log.
    #[getter]
    fn members(&self) -> Option<Members> {
        self.0.members().map(|_| Members(self.0.clone()))
    }

    /// Whether `adopt_view` would give another view than it last did.
    fn has_new_view(&self) -> bool {
        !self.0.communicator().is_forked() && self.0.has_new_view()
    }

    /// Has all ranks meet before one step, in a job without `members`.
    fn ask_to_stop(&self, py: Python<'_>) -> PyResult<()> {
        let communicator = communicator(&self.0)?;
        py.detach(|| communicator.ask_to_stop());
        Ok(())
    }

    /// Whether all ranks must meet before this step.
    fn reach(&self, py: Python<'_>, phase: u32, step: u64, samples: u64) -> PyResult<bool> {
        communicator(&self.0)?;
        let position = Position { phase, step };
        py.detach(|| self.0.reach(position, samples, &mut Program))?.map_err(exception)
    }

    /// The latest view. Later calls count as made in it.
    fn adopt_view(&self) -> PyResult<MembershipView> {
        communicator(&self.0).map(|_| MembershipView(self.0.adopt_view()))
    }

    /// The other ranks that are known to wait in `join`.
    fn draining(&self) -> PyResult<Vec<Rank>> {
        Ok(communicator(&self.0)?
            .draining()
            .into_iter()
            .filter_map(|it| self.number_of(it))
            .collect())
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let communicator = communicator(&self.0)?;
        flatten(py, &py.detach(|| communicator.stats()))
    }

    /// Notes an optimizer's step, so that bfrun can tell training from a program's last calls.
    fn count_step(&self) {
        self.0.count_step();
    }

    /// In seconds.
    fn set_timeout(&self, timeout: f64) {
        self.0.set_timeout(duration(timeout));
    }

    #[getter]
    fn rank(&self) -> Rank {
        self.number_of(self.0.communicator().rank()).expect("it is in its own subgroup")
    }

    /// For each rank, the lowest rank in the job of its host.
    #[getter]
    fn hosts(&self) -> Vec<Rank> {
        let hosts = self.0.hosts().into_iter().enumerate();
        hosts.filter_map(|(rank, host)| self.number_of(rank).map(|_| host)).collect()
    }

    /// Where later operations are recorded, and the counters until that timeline's `end`.
    fn set_timeline(&self, py: Python<'_>, timeline: Option<&Timeline>) {
        let timeline = timeline.map(|timeline| timeline.0.clone());
        py.detach(|| self.0.set_timeline(timeline));
    }

    /// `by_host` names the operations that keep off NCCL, and `timeout` is in seconds.
    fn set_gpu_settings(&self, nccl_library: Option<PathBuf>, by_host: Vec<String>, timeout: f64) {
        let timeout = duration(timeout);
        self.0.communicator().set_gpu_settings(GpuSettings { nccl_library, by_host, timeout });
    }

    #[getter]
    fn has_refused_nccl(&self) -> bool {
        self.0.communicator().has_refused_nccl()
    }

    /// Waits until no GPU has work of ours, for about `limit` seconds at most, and finalizes NCCL.
    fn drain_gpus(&self, py: Python<'_>, limit: u64) {
        if let Ok(communicator) = communicator(&self.0) {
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

    /// Bad arguments raise here; other errors at `wait`. `is_awaited` promises that the caller waits
    /// for the operation, or hands it over, before it gives a GPU other communication.
    #[pyo3(signature = (operation, name, is_awaited=false))]
    fn start(
        &self,
        py: Python<'_>,
        operation: &Operation,
        name: Option<&str>,
        is_awaited: bool,
    ) -> PyResult<Pending> {
        let (operation, own) = (self.prepare(py, operation.take(name)?)?, self.0.communicator());
        py.detach(|| {
            let handle = self.0.start(operation).map_err(exception)?;
            if !is_awaited && let Err(interruption) = own.keep_order_checking(&handle, &mut Program)
            {
                own.abandon(handle);
                return Err(interruption);
            }
            Ok(Pending::new(self.0.clone(), handle))
        })
    }

    /// Takes the place of a call whose arguments were rejected, and tells the peers why.
    /// `edges` are the sources and destinations of a call that counts on those.
    #[pyo3(signature = (reason, name, edges=None))]
    fn reject(
        &self,
        py: Python<'_>,
        reason: String,
        name: Option<&str>,
        edges: Option<(Vec<Rank>, Vec<Rank>)>,
    ) {
        let operation = match edges {
            Some((sources, destinations)) => {
                ops::rejected_on_edges(reason, &sources, &destinations)
            }
            None => ops::rejected(reason),
        };
        if let Ok(communicator) = communicator(&self.0) {
            py.detach(|| communicator.start(self.placed(operation.named(name))));
        }
    }

    /// Takes the place of gossip under this name, in which the peers then do without this rank.
    fn skip(&self, py: Python<'_>, name: &str) {
        if let Ok(communicator) = communicator(&self.0) {
            py.detach(|| communicator.start(self.placed(ops::skipped().named(Some(name)))));
        }
    }

    /// Fails every rank's calls until it resumes.
    fn abort(&self, py: Python<'_>, reason: &str, note: &str) -> PyResult<()> {
        let communicator = communicator(&self.0)?;
        py.detach(|| communicator.abort(reason, note));
        Ok(())
    }

    /// The notes of the aborts since this rank last resumed.
    fn aborts(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let communicator = communicator(&self.0)?;
        Ok(py.detach(|| communicator.aborts()).into_iter().map(|abort| abort.note).collect())
    }

    /// Returns how often the job has resumed, or `None` if `aborts` no longer gives `notes`.
    fn resume(&self, py: Python<'_>, notes: Vec<String>) -> PyResult<Option<u64>> {
        let communicator = communicator(&self.0)?;
        Ok(py.detach(|| communicator.resume(&notes)))
    }

    fn next_epoch(&self, py: Python<'_>) {
        if let Ok(communicator) = communicator(&self.0) {
            py.detach(|| communicator.next_epoch());
        }
    }
}

/// Tells bfrun that this rank has an uncaught exception, and whether a peer has caused that.
#[pyfunction]
pub fn announce_failure(py: Python<'_>, has_followed: bool) {
    py.detach(|| bluefog_bfrun::announce_failure(has_followed));
}
