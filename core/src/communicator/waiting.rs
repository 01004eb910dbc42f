//! The ways to wait for an operation.

use std::time::Duration;

use bluefog_engine::{DeviceCall, Engine, Error, Handle, Operation, Outcome, ops};
use bluefog_tensor::Stream;
use parking_lot::MutexGuard;

use super::driver::EngineGuard;
use super::watchdog::{Uninterrupted, Waiter, Watchdog};
use super::{Communicator, LINGER};

/// In a job that survives, a wait lasts two timeouts and this, so that a rank that freezes during
/// the first is evicted before its peers give up.
const EVICTION: Duration = Duration::from_secs(2);

fn result_of(handle: Handle) -> Result<Outcome, Error> {
    handle.into_result().unwrap_or_else(|_| unreachable!("the handle is done"))
}

impl Communicator {
    /// Runs an operation to its end.
    pub fn run(&self, operation: Operation) -> Result<Outcome, Error> {
        let Ok(result) = self.run_checking(operation, &mut Uninterrupted);
        result
    }

    /// Waits for an operation to end.
    pub fn wait(&self, handle: Handle) -> Result<Outcome, Error> {
        let Ok(()) = self.wait_checking(&handle, &mut Uninterrupted);
        result_of(handle)
    }

    /// Like [`run`](Self::run), but an interruption from `waiter` abandons the operation.
    pub fn run_checking<W: Waiter>(
        &self,
        mut operation: Operation,
        waiter: &mut W,
    ) -> Result<Result<Outcome, Error>, W::Interruption> {
        if self.is_simulated() {
            let handle = self.start(operation);
            return match self.wait_in_turns(&handle, waiter) {
                Ok(()) => Ok(result_of(handle)),
                Err(interruption) => {
                    self.abandon(handle);
                    Err(interruption)
                }
            };
        }
        self.prepare_gpus(&mut operation);
        let mut guard = self.driver.lock_for_caller();
        guard.engine().meter().hold_for(&operation.signature);
        let handle = guard.engine().start(operation);
        handle.device().into_iter().for_each(DeviceCall::note_wait);
        let waited = self.watch(&mut guard, &handle, Handle::is_done, waiter);
        if waited.is_err() {
            guard.engine().abandon(&handle);
        }
        drop(guard);
        self.driver.wait_for_gpu(&handle);
        waited.map(|()| result_of(handle))
    }

    /// Waits until the handle is done or `waiter` interrupts; the operation goes on in that case.
    pub fn wait_checking<W: Waiter>(
        &self,
        handle: &Handle,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        if self.is_simulated() && !handle.is_done() {
            self.wait_in_turns(handle, waiter)?;
        } else if !handle.is_done() {
            handle.device().into_iter().for_each(DeviceCall::note_wait);
            self.watch(&mut self.driver.lock_for_caller(), handle, Handle::is_done, waiter)?;
        }
        self.driver.wait_for_gpu(handle);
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
        let is_ready = |handle: &Handle| {
            handle.is_done() || handle.device().is_some_and(DeviceCall::is_queued)
        };
        self.watch(&mut self.driver.lock_for_caller(), handle, is_ready, waiter)?;
        if !handle.is_done() && handle.device().is_some_and(|gpu| gpu.make_wait(stream)) {
            return Ok(());
        }
        self.wait_checking(handle, waiter)
    }

    /// Call this before leaving an [ordered](Operation::ordered) operation to run in the background.
    /// It waits until the operation's NCCL work is queued, and has all later work on the GPU follow
    /// that. A peer that is late makes the operation go through the host instead.
    pub fn keep_order_checking<W: Waiter>(
        &self,
        handle: &Handle,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        let Some(gpu) = handle.device() else { return Ok(()) };
        let is_ready = |handle: &Handle| handle.is_done() || gpu.has_launched();
        if !is_ready(handle) {
            self.watch(&mut self.driver.lock_for_caller(), handle, is_ready, waiter)?;
        }
        if gpu.keep_order() { Ok(()) } else { self.wait_checking(handle, waiter) }
    }

    /// The wait of a simulated rank. It passes its turn even if the call has ended, so that time goes on.
    fn wait_in_turns<W: Waiter>(
        &self,
        handle: &Handle,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        self.driver.inspect(|engine| engine.set_blocked(Some((handle, true))));
        let mut has_probed = false;
        let waited = loop {
            match waiter.pass_turn() {
                Ok(_) if handle.is_done() => break Ok(()),
                Ok(false) => {}
                Ok(true) => self.driver.inspect(|engine| {
                    if !std::mem::replace(&mut has_probed, true) {
                        engine.send_probe(handle);
                    } else if let Some(diagnosis) = engine.diagnose(handle) {
                        engine
                            .give_up(handle, diagnosis.into_fault("is in a deadlock, as it waits"));
                    }
                }),
                Err(interruption) => break Err(interruption),
            }
        };
        self.driver.inspect(|engine| {
            engine.set_blocked(None);
            engine.meter().release();
        });
        waited
    }

    fn watch<W: Waiter>(
        &self,
        guard: &mut EngineGuard<'_>,
        handle: &Handle,
        is_ready: impl Fn(&Handle) -> bool,
        waiter: &mut W,
    ) -> Result<(), W::Interruption> {
        let mut watchdog = None;
        let tick = |engine: &mut MutexGuard<'_, Engine>| {
            let is_alone = MutexGuard::unlocked(engine, || waiter.check())?;
            engine.set_blocked(Some((handle, is_alone)));
            let watchdog = watchdog
                .get_or_insert_with(|| Watchdog::new(self.longest_wait(), engine.view().number()));
            if let Some(line) = watchdog.look(engine, handle) {
                let location = MutexGuard::unlocked(engine, || waiter.location())?;
                let location =
                    location.map_or_else(String::new, |location| format!(" (at {location})"));
                tracing::warn!("rank {} {line}{location}", self.rank());
            }
            Ok(())
        };
        let waited = guard.drive(Some(handle), |_| is_ready(handle), tick);
        guard.engine().set_blocked(None);
        waited
    }

    fn longest_wait(&self) -> Duration {
        match self.timeout.load().unwrap_or(Duration::MAX) {
            limit if self.driver.context.membership().survives => {
                limit.saturating_mul(2).saturating_add(EVICTION)
            }
            limit => limit,
        }
    }

    /// Makes no more calls, and answers peers until every rank has done this too. Call it once.
    pub fn finish(&self) -> Result<(), Error> {
        let linger = self.driver.update(Engine::retire).max(LINGER);
        self.run(ops::barrier())?;
        // What is still unsent after this was for a rank that has gone.
        self.driver.drive_at_most(linger, |engine| !engine.is_sending());
        Ok(())
    }
}
