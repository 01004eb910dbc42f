//! The ways to wait for an operation.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Communicator;
use super::driver::Turn;
use super::vigil::{Patient, Vigil, Waiter};
use crate::engine::Engine;
use crate::{Error, Handle, Operation, Outcome, Stream};

/// How long a call that was cut short waits for its work to leave the GPU.
const LEFTOVER_WORK: Duration = Duration::from_secs(3);
/// In a job that survives, a wait lasts two timeouts and this, so that a rank that freezes during
/// the first is evicted before its peers give up.
const EVICTION: Duration = Duration::from_secs(2);

fn result_of(handle: Handle) -> Result<Outcome, Error> {
    handle.into_result().unwrap_or_else(|_| unreachable!("the handle is done"))
}

impl Communicator {
    /// Runs an operation to its end.
    pub fn run(&self, operation: Operation) -> Result<Outcome, Error> {
        let Ok(result) = self.run_checking(operation, &mut Patient);
        result
    }

    /// Waits for an operation to end.
    pub fn wait(&self, handle: Handle) -> Result<Outcome, Error> {
        let Ok(()) = self.wait_checking(&handle, &mut Patient);
        result_of(handle)
    }

    /// Like [`run`](Self::run), but an interruption from `waiter` abandons the operation.
    pub fn run_checking<W: Waiter>(
        &self,
        mut operation: Operation,
        waiter: &mut W,
    ) -> Result<Result<Outcome, Error>, W::Interruption> {
        self.admit(&mut operation);
        let mut turn = self.driver.take_turn();
        turn.engine().meter().hold_for(&operation);
        let handle = turn.engine().start(operation);
        let waited = self.watch(&mut turn, &handle, Handle::is_done, waiter);
        if waited.is_err() {
            turn.engine().abandon(&handle);
        }
        drop(turn);
        self.outwait_gpu(&handle);
        waited.map(|()| result_of(handle))
    }

    /// Waits until the handle is done or `waiter` interrupts; the operation goes on in that case.
    pub fn wait_checking<W: Waiter>(
        &self,
        handle: &Handle,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        if !handle.is_done() {
            self.watch(&mut self.driver.take_turn(), handle, Handle::is_done, waiter)?;
        }
        self.outwait_gpu(handle);
        Ok(())
    }

    /// Like [`wait_checking`](Self::wait_checking), but for gossip on a GPU it returns as soon as
    /// later work on `stream` is sure to see the result. If the handle is not done then, wait for it
    /// later to hear of a failure, after which the output holds either its result or the input.
    pub fn hand_over_checking<W: Waiter>(
        &self,
        handle: &Handle,
        stream: Stream,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        let is_ready = |handle: &Handle| handle.is_done() || handle.is_queued();
        self.watch(&mut self.driver.take_turn(), handle, is_ready, waiter)?;
        if !handle.is_done() && handle.guard(stream) {
            return Ok(());
        }
        self.wait_checking(handle, waiter)
    }

    fn watch<W: Waiter>(
        &self,
        turn: &mut Turn<'_>,
        handle: &Handle,
        is_ready: impl Fn(&Handle) -> bool,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        let mut vigil = None;
        let tick = |engine: &mut MutexGuard<'_, Engine>| {
            let is_alone = MutexGuard::unlocked(engine, || waiter.check())?;
            engine.set_blocked(Some((handle, is_alone)));
            let vigil = vigil
                .get_or_insert_with(|| Vigil::new(self.longest_wait(), engine.view().number()));
            if let Some(line) = vigil.look(engine, handle) {
                let place = MutexGuard::unlocked(engine, || waiter.place())?;
                let place = place.map_or_else(String::new, |place| format!(" (at {place})"));
                tracing::warn!("rank {} {line}{place}", self.rank);
            }
            Ok(())
        };
        let waited = turn.drive(Some(handle), |_| is_ready(handle), tick);
        turn.engine().set_blocked(None);
        waited
    }

    fn longest_wait(&self) -> Duration {
        match self.timeout.load().unwrap_or(Duration::MAX) {
            limit if self.driver.place.survives() => {
                limit.saturating_mul(2).saturating_add(EVICTION)
            }
            limit => limit,
        }
    }

    /// Keeps a GPU from writing a tensor that the program believes to be its own again.
    pub(super) fn outwait_gpu(&self, handle: &Handle) {
        if handle.keeps_gpu_busy() {
            self.drive_at_most(LEFTOVER_WORK, |_| !handle.keeps_gpu_busy());
        }
    }

    pub(super) fn drive_at_most(&self, limit: Duration, is_done: impl Fn(&Engine) -> bool) {
        let deadline = Instant::now() + limit;
        let tick = |engine: &mut MutexGuard<'_, Engine>| {
            MutexGuard::bump(engine);
            if Instant::now() < deadline { Ok(()) } else { Err(()) }
        };
        let _ = self.driver.take_turn().drive(None, is_done, tick);
    }
}
