//! The engine's interface to its owner, and the loop that hands messages to its parts.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bluefog_membership::{Position, Process, Rank, View};

use crate::abort::{Aborts, first_epoch_of, generation_of};
use crate::deadlock::{Blocked, DeadlockDetector, diagnose, on_probe_reply};
use crate::operation::{Counting, Operation};
use crate::stamp::{ANY_THREAD, pack};
use crate::state::EngineState;
use crate::task::Task;
use crate::tasks::{BATCH, Tasks};
use crate::wire::{Abort, Body, Key, MAX_IN_FLIGHT, Message, shortened};
use crate::{
    DeviceBackend, DeviceCall, Diagnosis, Fault, Frame, Handle, Kind, Link, Meter, RankContext,
};

/// The epoch of a rank that will make no more calls.
pub const LAST_EPOCH: u64 = u64::MAX;

/// One rank's side of the protocol.
pub struct Engine {
    tasks: Tasks,
    backend: Option<Arc<dyn DeviceBackend>>,
    aborts: Aborts,
    detector: DeadlockDetector,
    next_id: u64,
    /// A loss that the job does not survive. Every later call fails with it.
    fatal: Option<Fault>,
}

impl Engine {
    /// Without a `backend` it rejects tensors on GPUs.
    pub fn new(
        context: Arc<RankContext>,
        link: Box<dyn Link>,
        backend: Option<Arc<dyn DeviceBackend>>,
    ) -> Self {
        let mut state = EngineState::new(context.rank, link, context.clock.clone());
        for &rank in context.membership().view().lost() {
            state.outbox.cut_off(rank, Fault::Absent { rank });
        }
        let (running, aborts, detector, next_id, fatal) = Default::default();
        Self { tasks: Tasks { context, state, running }, backend, aborts, detector, next_id, fatal }
    }

    /// Gives the operation its key, and sends its first headers.
    pub fn start(&mut self, mut operation: Operation) -> Handle {
        let id = self.next_id;
        self.next_id += 1;
        self.meter().stats.calls += u64::from(!matches!(operation.counting, Counting::Serving(_)));
        tracing::trace!("rank {} starts {}", self.tasks.state.rank, operation.signature);
        let (is_drain, rejection) =
            (operation.kind() == Kind::Drain, self.objection(&mut operation));
        let (task, handle) =
            Task::new(id, operation, self.tasks.context.clone(), &mut self.tasks.state);
        task.note_absences(&mut self.tasks.state);
        let abort = self.aborts().first().filter(|_| task.is_abortable()).map(Abort::fault);
        let fault = self.fatal.clone().or(abort).or(rejection);
        self.tasks.running.insert(id, Box::new(task));
        if is_drain && fault.is_none() {
            self.tasks.begin_drain(id);
        }
        self.tasks.with(id, |task, state| fault.map(Err).or_else(|| task.begin(state)));
        handle
    }

    /// Why the program cannot make another call now, if it cannot.
    fn objection(&self, operation: &mut Operation) -> Option<Fault> {
        let reason = match operation.counting {
            Counting::Serving(_) | Counting::Fixed(_) => return None,
            Counting::PerRank | Counting::PerEdge if self.tasks.state.is_draining() => {
                // Its peers have been told that there will be no such call.
                (operation.counting, operation.scope) = (Counting::OneSided, None);
                "another thread waits in join, so this rank can make no call".into()
            }
            _ if self.tasks.running.len() < MAX_IN_FLIGHT => return None,
            _ => format!("{MAX_IN_FLIGHT} calls are in flight, which is the limit; wait for some"),
        };
        Some(Fault::Rejected { rank: self.tasks.state.rank, reason })
    }

    /// Does a bounded amount of work. If it returns false, more needs a message from a peer.
    pub fn progress(&mut self) -> bool {
        let mut moved = false;
        for (attempt, fault) in self.backend.as_ref().map_or(Vec::new(), |backend| backend.poll()) {
            self.tasks.tell_all(Key::of_connection(attempt), Body::DeviceFailure(fault));
            moved = true;
        }
        for _ in 0..BATCH {
            let Some(frame) = self.tasks.state.outbox.receive() else { break };
            self.handle(frame);
            moved = true;
        }
        let tasks = &mut self.tasks;
        let woken = std::mem::take(&mut *tasks.context.woken.lock());
        for id in woken {
            tasks.with(id, Task::advance);
            moved = true;
        }
        let mut start = 0;
        while let Some(peer) = tasks.state.outbox.next_peer(start) {
            moved |= tasks.state.outbox.flush(peer) | tasks.stream(peer);
            start = peer + 1;
        }
        while let Some((peer, fault)) = tasks.state.outbox.pop_broken() {
            if let (Some(backend), Fault::Link { .. }) = (&self.backend, &fault) {
                backend.on_broken_link(&fault);
            }
            tasks.with_each(|task, state| task.lose_peer(state, peer, &fault));
            moved = true;
        }
        moved
    }

    fn handle(&mut self, frame: Frame) {
        let (tasks, from, key) = (&mut self.tasks, frame.from, frame.message.key);
        match frame.message.body {
            Body::Request(request) => {
                let operation = Operation::serving(&tasks.context, from, key, request);
                self.start(operation);
            }
            Body::Abort(abort) => {
                tasks.state.outbox.send(from, Message::about(key, Body::AbortConfirmed));
                self.aborts.apply(tasks, key.epoch, *abort);
            }
            Body::AbortConfirmed => {
                self.aborts.unconfirmed = self.aborts.unconfirmed.saturating_sub(1)
            }
            Body::Revoke => tasks.state.revoke_offer(&frame),
            Body::DeviceFailure(fault) => self.on_device_failure(key.count, fault),
            Body::Draining { is_idle } => tasks.on_draining(key.epoch, from, is_idle),
            Body::CallQuery => tasks.state.answer_call_query(from, key),
            Body::CallQueryReply(fault) => tasks.on_call_query_reply(from, key, fault),
            Body::Probe(probe) => self.detector.on_probe(tasks, &frame, probe),
            Body::Stop { phase, step } => {
                tasks.context.stop.lock().note_hold(from, Position { phase, step });
                self.ask_to_stop();
            }
            Body::ProbeReply(reply) => on_probe_reply(tasks, from, reply),
            _ => {
                if !tasks.deliver(frame) {
                    self.connect_devices_if_awaited();
                }
            }
        }
    }

    fn on_device_failure(&mut self, attempt: u64, fault: Fault) {
        self.backend.iter().for_each(|backend| backend.on_peer_failure(attempt, &fault));
        let key = Key::of_connection(attempt);
        self.tasks.state.early.remove(&key);
        self.tasks.with_holder(key, |task, state| task.abandon(state, fault));
        self.connect_devices_if_awaited();
    }

    /// Takes part if a peer has begun to connect the GPUs anew, although this rank may have no call.
    fn connect_devices_if_awaited(&mut self) {
        let is_awaited =
            |attempt| self.tasks.state.early.contains_key(&Key::of_connection(attempt));
        if let Some(operation) = self.backend.as_ref().and_then(|it| it.connect_if(&is_awaited)) {
            self.start(operation);
        }
    }

    /// Ends an operation without its result. Peers that depend on it get an error.
    pub fn abandon(&mut self, handle: &Handle) {
        self.give_up(handle, Fault::Abandoned { rank: self.tasks.state.rank });
    }

    /// The same, for this reason.
    pub fn give_up(&mut self, handle: &Handle, fault: Fault) {
        self.tasks.with(handle.id, |task, state| task.abandon(state, fault));
    }
}

/// Membership, epochs and aborts.
impl Engine {
    /// The latest view.
    pub fn view(&self) -> Arc<View> {
        self.tasks.context.membership().view().clone()
    }

    /// Whether the job goes on after a loss. All ranks choose the same, before their first call.
    pub fn set_survival(&mut self, survives: bool) {
        self.tasks.context.membership.lock().survives = survives;
        self.tasks.state.outbox.ignores_broken_links = survives;
    }

    /// Moves to the view without `rank`, which has died. All ranks must be told of the same losses
    /// in the same order.
    ///
    /// In a job that survives, its edges drop out of gossip, and collectives start again without it.
    pub fn lose(&mut self, rank: Rank, reason: &str) {
        let tasks = &mut self.tasks;
        let Some(view) = tasks.context.membership.lock().remove(rank) else { return };
        let (survives, reason) = (tasks.context.membership().survives, shortened(reason.into()));
        tasks.state.outbox.meter.stats.losses.push((rank, reason.clone()));
        let fault = if survives { Fault::Absent { rank } } else { Fault::Lost { rank, reason } };
        self.backend.iter().for_each(|backend| backend.on_view(&view, &fault));
        let attempt = self.backend.as_ref().map_or(0, |backend| backend.attempt());
        tasks.state.outbox.cut_off(rank, fault.clone());
        tasks.state.log.forgotten_stamp = pack(ANY_THREAD, u64::MAX);
        tasks.state.early.retain(|key, frames| {
            frames.retain(|frame| frame.from != rank);
            let is_outdated = key.is_connection() && key.count < attempt;
            !frames.is_empty() && !is_outdated
        });
        if !survives {
            self.fatal.get_or_insert(fault.clone());
        }
        // Every call gets the view before any goes on, since the end of one can let another start.
        tasks.running.values_mut().for_each(|task| task.follow(&view));
        tasks.with_each(|task, state| match survives && !task.ends_with(rank, attempt) {
            true => task.survive(state, rank),
            false => task.abandon(state, fault.clone()),
        });
        tasks.context.release_locks(Some(rank));
    }

    /// Moves to `view`, in which the ranks `arrivals` are new, and begins an epoch that all its
    /// members share. No member may have a call in flight. `processes` are those of the view that
    /// have not been lost since.
    pub fn admit(&mut self, view: View, arrivals: &[Rank], processes: &[&Process]) {
        let (tasks, view) = (&mut self.tasks, Arc::new(view));
        let (rank, earlier) = (tasks.state.rank, tasks.context.membership().view().clone());
        let find = |rank| processes.iter().find(|it| it.rank == rank && view.contains(rank));
        for peer in (0..view.size()).filter(|&peer| !earlier.contains(peer)) {
            match find(rank).zip(find(peer)) {
                Some((own, process)) => tasks.state.outbox.admit(own, process),
                None => tasks.state.outbox.cut_off(peer, Fault::Absent { rank: peer }),
            }
        }
        tasks.context.membership.lock().admit(view.clone());
        tasks.context.size.store(view.size(), Ordering::Relaxed);
        tasks.state.outbox.meter.stats.arrivals.extend(arrivals);
        tasks.state.log.forgotten_stamp = pack(ANY_THREAD, u64::MAX);
        if let Some(backend) = &self.backend {
            backend.on_admission(&view);
            tasks.with_each(|task, state| {
                task.connects_before(backend.attempt())
                    .then(|| task.abandon(state, Fault::Restarted))?
            });
        }
        tasks.begin_epoch(first_epoch_of(view.number()));
    }

    /// Fails all calls, those in flight and those to come, since the job cannot go on here.
    ///
    /// The peers are told nothing, now or later. One that has yet to hear of this rank's eviction
    /// would otherwise fail too, where it should go on without this rank.
    pub fn fail(&mut self, fault: Fault) {
        self.tasks.state.outbox.is_silent = true;
        let fault = self.fatal.get_or_insert(fault).clone();
        self.backend.iter().for_each(|backend| backend.on_broken_link(&fault));
        self.tasks.with_each(|task, state| task.abandon(state, fault.clone()));
    }

    /// Has the programs of all ranks stop before one step, the first that none has begun.
    pub fn ask_to_stop(&mut self) {
        let hold = self.tasks.context.stop.lock().hold();
        if let Some(Position { phase, step }) = hold {
            self.tasks.tell_all(Key::of_epoch(self.epoch()), Body::Stop { phase, step });
        }
    }

    /// The epoch in which this rank's next call counts.
    pub fn epoch(&self) -> u64 {
        self.tasks.epoch()
    }

    /// Starts counting calls afresh. Operations in flight go on; peers that wait for any other
    /// call of an earlier epoch are told that this rank has ended.
    pub fn next_epoch(&mut self) {
        self.tasks.begin_epoch(self.epoch().saturating_add(1));
    }

    /// The same, for good: this rank's program will make no more calls. Returns what
    /// [`Link::begin_closing`] does.
    pub fn retire(&mut self) -> Duration {
        self.tasks.begin_epoch(LAST_EPOCH);
        self.tasks.state.outbox.link_mut().begin_closing()
    }

    /// Fails every rank's calls until that rank resumes. Windows are still served.
    pub fn abort(&mut self, reason: &str, note: &str) {
        self.aborts.raise(&mut self.tasks, reason, note);
    }

    /// Whether every peer knows of this rank's aborts.
    pub fn is_abort_confirmed(&self) -> bool {
        self.aborts.unconfirmed == 0
    }

    /// The aborts since this rank last resumed.
    pub fn aborts(&self) -> &[Abort] {
        self.aborts.in_force(self.epoch())
    }

    /// After an abort, begins the epoch in which all ranks that resume meet again. Returns how
    /// many times the job has resumed.
    pub fn resume(&mut self) -> u64 {
        self.aborts.resume(&mut self.tasks);
        generation_of(self.epoch())
    }
}

/// What the owner needs to decide whether to poll or to sleep.
impl Engine {
    /// Whether this rank is draining or has ended, and so waits for as long as others have work.
    pub fn waits_for_workers(&self) -> bool {
        self.tasks.state.is_draining() || self.epoch() == LAST_EPOCH
    }

    /// Whether any task or message of this rank is unfinished.
    pub fn is_busy(&self) -> bool {
        !self.tasks.running.is_empty() || self.is_sending()
    }

    /// Whether it has a window, so that a request may come at any time.
    pub fn is_serving(&self) -> bool {
        !self.tasks.context.services.lock().is_empty()
    }

    /// Whether a peer's request is being served, and not waiting for a lock.
    pub fn is_answering(&self) -> bool {
        self.tasks.running.values().any(|task| task.is_answering())
    }

    /// Whether any message has yet to leave.
    pub fn is_sending(&self) -> bool {
        !self.tasks.state.outbox.is_empty()
    }

    /// The GPU side of each running call that has one.
    pub fn device_calls(&self) -> impl Iterator<Item = &dyn DeviceCall> {
        self.tasks.running.values().filter_map(|task| task.device())
    }

    /// See [`Link::rings_doorbell`].
    pub fn rings_doorbell(&self) -> bool {
        self.tasks.state.outbox.link().rings_doorbell()
    }

    /// See [`Link::before_sleep`].
    pub fn before_sleep(&mut self, is_idle: bool) {
        self.tasks.state.outbox.link_mut().before_sleep(is_idle);
    }

    /// How long it could sleep now without slowing anything down.
    pub fn poll_interval(&self, now: Instant) -> Duration {
        let interval = self.tasks.state.outbox.link().poll_interval(now);
        if interval.is_zero() || self.has_much_coming() { interval } else { Duration::ZERO }
    }

    /// Whether some sender has ample credit. If none has, every sleep adds to a round trip.
    pub fn has_much_coming(&self) -> bool {
        let outbox = &self.tasks.state.outbox;
        self.tasks.running.values().any(|task| task.transfer.has_much_coming(outbox))
    }
}

/// Diagnostics and statistics.
impl Engine {
    /// Says that the program waits for this call, and whether it has no other thread; or for none.
    pub fn set_blocked(&mut self, blocked: Option<(&Handle, bool)>) {
        self.detector.blocked =
            blocked.map(|(handle, is_alone)| Blocked { id: handle.id, is_alone });
    }

    /// Asks the peers why the call waits. Give them a moment, and then call `diagnose`.
    pub fn send_probe(&mut self, handle: &Handle) {
        self.detector.send_probe(&mut self.tasks, handle.id);
    }

    /// What the last probe has found so far; `None` if the call has ended.
    pub fn diagnose(&self, handle: &Handle) -> Option<Diagnosis> {
        diagnose(&self.tasks, handle.id)
    }

    /// The counters, which the owner also tells when the program waits.
    pub fn meter(&mut self) -> &mut Meter {
        &mut self.tasks.state.outbox.meter
    }

    /// Notes what holds up the call that the program waits for.
    pub fn note_hold_up(&mut self, handle: &Handle, now: Instant) {
        self.note_hold_up_of(handle.id, now);
    }

    /// Whether the call in which the program is [blocked](Self::set_blocked) has yet to end. If so,
    /// this notes what holds it up.
    pub fn is_held_up(&mut self) -> bool {
        let id = self.detector.blocked.as_ref().map(|blocked| blocked.id);
        let id = id.filter(|id| self.tasks.running.contains_key(id));
        id.inspect(|&id| self.note_hold_up_of(id, (self.tasks.context.clock)())).is_some()
    }

    fn note_hold_up_of(&mut self, id: u64, now: Instant) {
        let Some(task) = self.tasks.running.get(&id) else { return };
        let late = || task.transfer.unanswered();
        let is_parked = || task.transfer.awaited().next().is_none() && task.device().is_none();
        let is_waiting = late().next().is_some() || is_parked();
        self.tasks.state.outbox.meter.note_hold_up(is_waiting, late, now);
    }

    /// How many calls and messages the engine holds.
    pub fn backlog(&self) -> usize {
        self.tasks.running.len() + self.tasks.state.holders.len() + self.tasks.state.early.len()
    }
}
