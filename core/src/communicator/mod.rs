//! The engine with its threads.
//!
//! A caller that waits drives the engine itself, since a hand-over to another thread costs more
//! than a small exchange. The progress thread drives it the rest of the time.

mod driver;
mod gauge;
mod pace;
mod vigil;
mod waiting;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;

use self::driver::Driver;
pub(crate) use self::gauge::Gauge;
pub use self::vigil::Waiter;
use crate::engine::{Engine, LAST_EPOCH};
use crate::gpu::Stage;
use crate::lineage::Lineage;
use crate::link::{Bells, Link};
use crate::{
    Abort, Error, GpuSettings, Handle, Operation, Pool, Rank, SetupError, Stats, View, ops,
};

/// How long an ending rank waits for its last messages to leave.
const LINGER: Duration = Duration::from_secs(1);
/// How long an aborting rank waits for its peers to confirm. Only a frozen one takes that long.
const CONFIRMATION: Duration = Duration::from_secs(5);

/// One rank's connection to its job. Any thread may use it, but not a forked child.
pub struct Communicator {
    driver: Arc<Driver>,
    thread: Option<JoinHandle<()>>,
    rank: Rank,
    size: usize,
    lineage: Lineage,
    timeout: AtomicCell<Option<Duration>>,
}

impl Communicator {
    pub(crate) fn new(
        rank: Rank,
        size: usize,
        link: Box<dyn Link>,
        bells: Box<dyn AsRef<Bells> + Send + Sync>,
    ) -> Result<Self, SetupError> {
        let lineage = Lineage::new()
            .map_err(|source| SetupError::System { action: "watch for forks", source })?;
        let driver = Arc::new(Driver::new(rank, size, link, bells.into()));
        let serving = driver.clone();
        let thread = thread::Builder::new().name("bluefog".into()).spawn(move || serving.serve());
        let thread = thread
            .map_err(|source| SetupError::System { action: "start the progress thread", source })?;
        let timeout = AtomicCell::new(None);
        Ok(Self { driver, thread: Some(thread), rank, size, lineage, timeout })
    }

    /// This process's number in the job.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of processes in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Recycled memory for large results.
    pub fn pool(&self) -> &Pool {
        &self.driver.place.pool
    }

    /// Whether this is a forked copy of the process that made the communicator. It must then be
    /// left alone: its links belong to the parent.
    pub fn is_forked(&self) -> bool {
        self.lineage.is_forked()
    }

    /// How long a wait may last. In `join` only time in which no rank makes a call counts, and
    /// `finish` has no limit.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.timeout.store(timeout);
    }

    /// Whether the job goes on after a loss. All ranks choose the same, before their first call.
    pub fn set_survival(&self, survives: bool) {
        self.driver.nudge(|engine| engine.set_survival(survives));
    }

    /// `rank` has died, as `reason` says in words. Some arbiter must tell all ranks of the same
    /// losses in the same order, each once that rank can no longer run.
    pub fn declare_lost(&self, rank: Rank, reason: &str) {
        self.driver.nudge(|engine| engine.lose(rank, reason));
    }

    /// Who is in the job, as far as this rank has heard.
    pub fn view(&self) -> Arc<View> {
        self.driver.place.roster.lock().view().clone()
    }

    /// The other ranks that are known to wait in [`join`](ops::join).
    pub fn joined(&self) -> Vec<Rank> {
        self.driver.place.roster.lock().draining().map(|(rank, _)| rank).collect()
    }

    /// What this rank has sent and received so far, and where its time has gone.
    pub fn stats(&self) -> Stats {
        self.driver.inspect(|engine| engine.stats(Instant::now()))
    }

    /// Applies to operations that start from now on.
    pub fn set_gpu_settings(&self, settings: GpuSettings) {
        *self.driver.place.gpus.connection.settings() = settings;
    }

    /// Whether the ranks have decided against NCCL.
    pub fn has_refused_nccl(&self) -> bool {
        self.driver.place.gpus.connection.stage() == Stage::Off
    }

    /// Whether the operation would try NCCL. Each of its edges may still go through the host.
    pub fn would_use_nccl(&self, operation: &Operation) -> bool {
        operation.uses_gpu()
            && !self.has_refused_nccl()
            && operation.wants_nccl(&self.driver.place.gpus.connection.settings().by_host)
    }

    /// Readies the GPUs of an operation that is about to start.
    fn admit(&self, operation: &mut Operation) {
        let gpus = &self.driver.place.gpus;
        operation.mark_streams(gpus);
        if let Some(access) = operation.nccl_access().filter(|_| self.size > 1) {
            let connect = self.driver.place.reconnect.get_or_init(|| {
                // Loading takes a while, so it is not left to the engine.
                gpus.connection.library();
                let access = access.fork();
                Box::new(move || ops::connect(&access))
            });
            connect().map(|operation| self.start(operation));
        }
    }

    /// Starts an operation, which goes on in the background.
    pub fn start(&self, mut operation: Operation) -> Handle {
        self.admit(&mut operation);
        self.driver.nudge(|engine| engine.start(operation))
    }

    /// Whether an operation has ended.
    pub fn poll(&self, handle: &Handle) -> bool {
        handle.is_done() || {
            self.driver.nudge(Engine::progress);
            handle.is_done()
        }
    }

    /// Ends an operation without its result. Peers that depend on it get an error.
    pub fn abandon(&self, handle: Handle) {
        self.driver.nudge(|engine| engine.abandon(&handle));
        self.outwait_gpu(&handle);
    }

    /// Gives the calls on GPUs a second to end, and then their queued work at most `limit`. Call it
    /// before CUDA shuts down.
    pub fn drain_gpus(&self, limit: Duration) {
        self.drive_at_most(LINGER, |engine| !engine.uses_gpus());
        self.drive_at_most(limit, |engine| !engine.keeps_gpus_busy());
    }

    /// Leaves the current epoch, without waiting. Peers that wait for a further call of that epoch
    /// get an error, and later calls match those of peers that have done the same.
    pub fn next_epoch(&self) {
        self.driver.nudge(|engine| engine.begin_epoch(engine.epoch().saturating_add(1)));
    }

    /// Fails every rank's calls, those in flight and those to come, until that rank
    /// [resumes](Self::resume). Windows stay, and their mutexes are released. On return the peers
    /// have heard.
    pub fn abort(&self, reason: &str, note: &str) {
        self.driver.nudge(|engine| engine.abort(reason, note));
        self.drive_at_most(CONFIRMATION, Engine::is_abort_confirmed);
    }

    /// The aborts since this rank last resumed.
    pub fn aborts(&self) -> Vec<Abort> {
        self.driver.nudge(|engine| engine.aborts().to_vec())
    }

    /// After the aborts with these notes, lets calls match again, afresh. Returns how often the job
    /// has resumed, or does nothing if another abort has come since the caller looked.
    pub fn resume(&self, notes: &[String]) -> Option<u64> {
        self.driver.nudge(|engine| {
            engine.aborts().iter().map(|abort| &abort.note).eq(notes).then(|| {
                engine.resume();
                engine.generation()
            })
        })
    }

    /// Tells whoever asks that this rank will make no more calls.
    pub fn retire(&self) {
        self.driver.nudge(|engine| {
            if engine.epoch() != LAST_EPOCH {
                engine.begin_epoch(LAST_EPOCH);
            }
        });
    }

    /// Retires, and goes on answering until every rank has done this too. Call it once.
    pub fn finish(&self) -> Result<(), Error> {
        self.retire();
        self.run(ops::barrier())?;
        // What is still unsent after this was for a rank that has gone.
        self.drive_at_most(LINGER, |engine| !engine.is_sending());
        Ok(())
    }

    /// Stops the progress thread. Operations then advance only while they are waited for.
    pub fn stop(&self) {
        self.driver.stop();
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
