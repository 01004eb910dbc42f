//! The engine with its threads.
//!
//! A caller that waits drives the engine itself, since a hand-over to another thread costs more
//! than a small exchange. The progress thread drives it the rest of the time.

mod driver;
mod pace;

use std::convert::Infallible;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use self::driver::Driver;
use crate::engine::{Engine, Place};
use crate::link::{Bells, Link};
use crate::{Error, Handle, Operation, Outcome, Pool, Rank, SetupError, ops};

/// The epoch of ranks that have ended for good.
const LAST_EPOCH: u32 = u32::MAX;
/// How long an ending rank waits for its last messages to leave.
const LINGER: Duration = Duration::from_secs(1);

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
        let pool = Pool::default();
        let engine = Engine::new(Place::new(rank, size, pool.clone()), link);
        let driver = Arc::new(Driver::new(engine, bells, pool));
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
        &self.driver.pool
    }

    /// Whether this is a forked copy of the process that made the communicator. It must then be
    /// left alone: its links belong to the parent.
    pub fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }

    /// Starts an operation, which goes on in the background.
    pub fn start(&self, operation: Operation) -> Handle {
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
        operation: Operation,
        check: impl FnMut() -> Result<(), E>,
    ) -> Result<Result<Outcome, Error>, E> {
        let mut turn = self.driver.take_turn();
        let handle = turn.engine().start(operation);
        match turn.drive(|_| handle.is_done(), check) {
            Ok(()) => Ok(result_of(handle)),
            Err(interruption) => {
                turn.engine().abandon(&handle);
                Err(interruption)
            }
        }
    }

    /// Waits until the handle is done or `check` fails; the operation goes on in that case.
    pub fn wait_checking<E>(
        &self,
        handle: &Handle,
        check: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        if handle.is_done() {
            return Ok(());
        }
        self.driver.take_turn().drive(|_| handle.is_done(), check)
    }

    /// Leaves the current epoch, without waiting. Peers that wait for a further call of that epoch
    /// get an error, and later calls match those of peers that have done the same.
    pub fn next_epoch(&self) {
        self.driver.nudge(|engine| engine.begin_epoch(engine.epoch().saturating_add(1)));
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
        let deadline = std::time::Instant::now() + LINGER;
        let check = || if std::time::Instant::now() < deadline { Ok(()) } else { Err(()) };
        // What is still unsent after that was for a rank that has gone.
        let _ = self.driver.take_turn().drive(|engine| !engine.is_sending(), check);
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
