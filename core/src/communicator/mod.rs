//! The engine with its threads.
//!
//! A caller that waits drives the engine itself, since a hand-over to another thread costs more
//! than a small exchange. The progress thread drives it the rest of the time.

mod backoff;
mod driver;
mod waiting;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bluefog_engine::{DeviceCall, Engine, Fault, Handle, Operation, RankContext, Stats, ops};
use bluefog_links::{Links, ShmLink};
use crossbeam_utils::atomic::AtomicCell;

pub(crate) use self::driver::Driver;
pub use self::watchdog::Waiter;
use crate::fork::ForkDetector;
use crate::{Abort, GpuSettings, Pool, Rank, SetupError, View};

/// How long an ending rank waits for its last messages to leave.
const LINGER: Duration = Duration::from_secs(1);
/// How long an aborting rank waits for its peers to confirm. Only a frozen one takes that long.
const CONFIRMATION: Duration = Duration::from_secs(5);

/// How long an exiting rank waits for the others to exit too, and then for NCCL to finalize.
const MEETING: Duration = Duration::from_secs(2);
const FINALIZING: Duration = Duration::from_secs(5);

/// One rank's connection to its job. Any thread may use it, but not a forked child.
pub struct Communicator {
    pub(crate) driver: Arc<Driver>,
    /// The progress thread. A simulated rank has none.
    thread: Option<JoinHandle<()>>,
    fork_detector: ForkDetector,
    timeout: AtomicCell<Option<Duration>>,
}

impl Communicator {
    /// All the ranks of a job inside this process, linked by shared memory: one for each thread.
    pub fn local(size: usize) -> Result<Vec<Self>, SetupError> {
        let links = ShmLink::all(size).map_err(SetupError::during("share memory"))?;
        (0..)
            .zip(links)
            .map(|(rank, link)| Self::new(rank, View::first(size), link.into()))
            .collect()
    }

    pub(crate) fn new(rank: Rank, view: View, links: Links) -> Result<Self, SetupError> {
        let context = RankContext::new(rank, view, Pool::default(), Instant::now);
        let mut communicator = Self::without_thread(context, links)?;
        let serving = communicator.driver.clone();
        let thread = thread::Builder::new().name("bluefog".into()).spawn(move || serving.serve());
        communicator.thread =
            Some(thread.map_err(SetupError::during("start the progress thread"))?);
        Ok(communicator)
    }

    /// For a simulation, which drives the engine while this rank [waits](Waiter::pass_turn).
    pub(crate) fn without_thread(
        context: Arc<RankContext>,
        links: Links,
    ) -> Result<Self, SetupError> {
        let fork_detector = ForkDetector::new().map_err(SetupError::during("watch for forks"))?;
        let (driver, timeout) = (Arc::new(Driver::new(context, links)), AtomicCell::new(None));
        Ok(Self { driver, thread: None, fork_detector, timeout })
    }

    fn is_simulated(&self) -> bool {
        self.thread.is_none()
    }

    /// This process's number in the job.
    pub fn rank(&self) -> Rank {
        self.driver.context.rank
    }

    /// The number of ranks in the job, lost ones included.
    pub fn size(&self) -> usize {
        self.driver.context.size()
    }

    /// Recycled memory for large results.
    pub fn pool(&self) -> &Pool {
        &self.driver.context.pool
    }

    /// Whether this is a forked copy of the process that made the communicator. It must then be
    /// left alone: its links belong to the parent.
    pub fn is_forked(&self) -> bool {
        self.fork_detector.is_forked()
    }

    /// How long a wait may last. In a drain only time in which no rank makes a call counts, and
    /// `finish` has no limit.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.timeout.store(timeout);
    }

    /// Whether the job goes on after a loss. All ranks choose the same, before their first call.
    pub fn set_survival(&self, survives: bool) {
        self.driver.update(|engine| engine.set_survival(survives));
    }

    /// What [`set_survival`](Self::set_survival) has chosen.
    pub fn survives(&self) -> bool {
        self.driver.context.membership().survives
    }

    /// `rank` has died, as `reason` says in words. Some arbiter must tell all ranks of the same
    /// losses in the same order, each once that rank can no longer run.
    pub fn declare_lost(&self, rank: Rank, reason: &str) {
        self.driver.update(|engine| engine.lose(rank, reason));
    }

    /// Who is in the job, as far as this rank has heard.
    pub fn view(&self) -> Arc<View> {
        self.driver.context.membership().view().clone()
    }

    /// Has the programs of all ranks stop before one step; see [`Job::reach`](crate::Job::reach).
    pub fn ask_to_stop(&self) {
        self.driver.update(Engine::ask_to_stop);
    }

    /// The other ranks that are known to [drain](crate::ops::drain).
    pub fn draining(&self) -> Vec<Rank> {
        self.driver.context.membership().draining().map(|(rank, _)| rank).collect()
    }

    /// What this rank has sent and received so far, and where its time has gone.
    pub fn stats(&self) -> Stats {
        self.driver.inspect(|engine| engine.meter().read())
    }

    /// Applies to operations that start from now on.
    pub fn set_gpu_settings(&self, settings: GpuSettings) {
        self.driver.cuda.set_settings(settings);
    }

    /// Whether the ranks have decided against NCCL.
    pub fn has_refused_nccl(&self) -> bool {
        self.driver.cuda.has_refused_nccl()
    }

    /// Readies the GPUs of an operation that is about to start.
    fn prepare_gpus(&self, operation: &mut Operation) {
        if operation.streams().is_empty() {
            return;
        }
        if self.is_simulated() {
            operation.reject("a simulated job takes only tensors on the CPU");
        } else if let Some(connecting) = self.driver.cuda.prepare(operation) {
            self.start(connecting);
        }
    }

    /// Starts an operation, which goes on in the background.
    pub fn start(&self, mut operation: Operation) -> Handle {
        self.prepare_gpus(&mut operation);
        self.driver.update(|engine| engine.start(operation))
    }

    /// Whether an operation has ended.
    pub fn poll(&self, handle: &Handle) -> bool {
        handle.is_done() || {
            self.driver.update(Engine::progress);
            handle.is_done()
        }
    }

    /// Ends an operation without its result. Peers that depend on it get an error.
    pub fn abandon(&self, handle: Handle) {
        self.driver.update(|engine| engine.abandon(&handle));
        self.driver.wait_for_gpu(&handle);
    }

    /// The same, but to gossip on the peers this rank is merely absent.
    pub fn withdraw(&self, handle: Handle) {
        let fault = Fault::Withdrawn { rank: self.rank() };
        self.driver.update(|engine| engine.give_up(&handle, fault));
        self.driver.wait_for_gpu(&handle);
    }

    /// Gives the calls on GPUs a second to end, and then their queued work at most `limit`. Then
    /// finalizes NCCL's communicator. Call it before CUDA shuts down.
    pub fn drain_gpus(&self, limit: Duration) {
        self.driver.drive_at_most(LINGER, |engine| {
            !self.driver.cuda.is_connecting() && engine.device_calls().next().is_none()
        });
        self.driver
            .drive_at_most(limit, |engine| !engine.device_calls().any(DeviceCall::is_working));
        // Finalizing takes all members. If some still have work, the process's end must do instead.
        // A late rank may pass the first barrier on the headers of those that have since given up.
        if self.driver.cuda.is_connected() && self.meets_all_soon() && self.meets_all_soon() {
            let has_closed = self.driver.cuda.close();
            self.driver.drive_at_most(FINALIZING, |_| has_closed());
        }
    }

    fn meets_all_soon(&self) -> bool {
        let meeting = self.start(ops::barrier().named(Some("bluefog.finalize")));
        self.driver.drive_at_most(MEETING, |_| meeting.is_done());
        let has_met = meeting.is_done() && meeting.error().is_none();
        self.abandon(meeting);
        has_met
    }

    /// Leaves the current epoch, without waiting. Peers that wait for a further call of that epoch
    /// get an error, and later calls match those of peers that have done the same.
    pub fn next_epoch(&self) {
        self.driver.update(Engine::next_epoch);
    }

    /// Fails every rank's calls, those in flight and those to come, until that rank
    /// [resumes](Self::resume). Windows stay, and their mutexes are released. On return the peers
    /// have heard.
    pub fn abort(&self, reason: &str, note: &str) {
        self.driver.update(|engine| engine.abort(reason, note));
        self.driver.drive_at_most(CONFIRMATION, Engine::is_abort_confirmed);
    }

    /// The aborts since this rank last resumed.
    pub fn aborts(&self) -> Vec<Abort> {
        self.driver.update(|engine| engine.aborts().to_vec())
    }

    /// After the aborts with these notes, lets calls match again, afresh. Returns how often the job
    /// has resumed, or does nothing if another abort has come since the caller looked.
    pub fn resume(&self, notes: &[String]) -> Option<u64> {
        self.driver.update(|engine| {
            engine.aborts().iter().map(|abort| &abort.note).eq(notes).then(|| engine.resume())
        })
    }

    /// On return the progress thread has made its last pass. Only waiting then advances operations.
    pub fn stop(&self) {
        self.driver.update(|_| self.driver.stopping.store(true, Ordering::SeqCst));
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_forked() {
            // The thread does not exist here. Its share of the driver keeps the links untouched.
            return std::mem::forget(thread);
        }
        self.stop();
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}
