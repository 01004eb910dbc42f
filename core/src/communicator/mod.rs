//! The engine with its threads.
//!
//! A caller that waits drives the engine itself, since a hand-over to another thread costs more
//! than a small exchange. The progress thread drives it the rest of the time.

mod driver;
mod pace;

use std::convert::Infallible;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use self::driver::Driver;
use crate::engine::Engine;
use crate::gpu::Stage;
use crate::link::{Bells, Link};
use crate::{
    Abort, Error, GpuSettings, Handle, Operation, Outcome, Pool, Rank, SetupError, Stream, ops,
};

/// The epoch of ranks that have ended for good.
const LAST_EPOCH: u64 = u64::MAX;
/// How long an ending rank waits for its last messages to leave.
const LINGER: Duration = Duration::from_secs(1);
/// How long an aborting rank waits for its peers to confirm. Only a frozen one takes that long.
const CONFIRMATION: Duration = Duration::from_secs(5);
/// How long a call that was cut short waits for its work to leave the GPU.
const LEFTOVER_WORK: Duration = Duration::from_secs(3);

/// One rank's connection to its job. Any thread may use it, but not a forked child.
pub struct Communicator {
    driver: Arc<Driver>,
    thread: Option<JoinHandle<()>>,
    rank: Rank,
    size: usize,
    pid: u32,
}

impl Communicator {
    pub(crate) fn new(
        rank: Rank,
        size: usize,
        link: Box<dyn Link>,
        bells: Box<dyn AsRef<Bells> + Send + Sync>,
    ) -> Result<Self, SetupError> {
        let driver = Arc::new(Driver::new(rank, size, link, bells.into()));
        let serving = driver.clone();
        let thread = thread::Builder::new().name("bluefog".into()).spawn(move || serving.serve());
        let thread = thread
            .map_err(|source| SetupError::System { action: "start the progress thread", source })?;
        Ok(Self { driver, thread: Some(thread), rank, size, pid: std::process::id() })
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
        self.pid != std::process::id()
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

    /// Keeps a GPU from writing a tensor that the program believes to be its own again.
    fn outwait_gpu(&self, handle: &Handle) {
        if handle.keeps_gpu_busy() {
            self.drive_at_most(LEFTOVER_WORK, |_| !handle.keeps_gpu_busy());
        }
    }

    /// Runs an operation to its end.
    pub fn run(&self, operation: Operation) -> Result<Outcome, Error> {
        let Ok(result) = self.run_checking(operation, never);
        result
    }

    /// Waits for an operation to end.
    pub fn wait(&self, handle: Handle) -> Result<Outcome, Error> {
        let Ok(()) = self.wait_checking(&handle, never);
        result_of(handle)
    }

    /// Like [`run`](Self::run), but calls `check` about 20 times a second. An error from that
    /// abandons the operation.
    pub fn run_checking<E>(
        &self,
        mut operation: Operation,
        check: impl FnMut() -> Result<(), E>,
    ) -> Result<Result<Outcome, Error>, E> {
        self.admit(&mut operation);
        let mut turn = self.driver.take_turn();
        let handle = turn.engine().start(operation);
        let waited = turn.drive(|_| handle.is_done(), check);
        if waited.is_err() {
            turn.engine().abandon(&handle);
        }
        drop(turn);
        self.outwait_gpu(&handle);
        waited.map(|()| result_of(handle))
    }

    /// Waits until the handle is done or `check` fails; the operation goes on in that case.
    pub fn wait_checking<E>(
        &self,
        handle: &Handle,
        check: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        if !handle.is_done() {
            self.driver.take_turn().drive(|_| handle.is_done(), check)?;
        }
        self.outwait_gpu(handle);
        Ok(())
    }

    /// Like [`wait_checking`](Self::wait_checking), but for gossip on a GPU it returns as soon as
    /// later work on `stream` is sure to see the result. If the handle is not done then, wait for it
    /// later to hear of a failure, after which the output holds either its result or the input.
    pub fn hand_over_checking<E>(
        &self,
        handle: &Handle,
        stream: Stream,
        mut check: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        self.driver.take_turn().drive(|_| handle.is_done() || handle.is_queued(), &mut check)?;
        if !handle.is_done() && handle.guard(stream) {
            return Ok(());
        }
        self.wait_checking(handle, check)
    }

    /// Waits, for at most `limit`, until no GPU has work of ours. Call it before CUDA shuts down.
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

    /// After an abort, lets calls match again, afresh. Returns how often the job has resumed.
    pub fn resume(&self) -> u64 {
        self.driver.nudge(|engine| {
            engine.resume();
            engine.generation()
        })
    }

    fn drive_at_most(&self, limit: Duration, is_done: impl Fn(&Engine) -> bool) {
        let deadline = Instant::now() + limit;
        let check = || if Instant::now() < deadline { Ok(()) } else { Err(()) };
        let _ = self.driver.take_turn().drive(is_done, check);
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

fn never() -> Result<(), Infallible> {
    Ok(())
}

fn result_of(handle: Handle) -> Result<Outcome, Error> {
    handle.into_result().unwrap_or_else(|_| unreachable!("the handle is done"))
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
