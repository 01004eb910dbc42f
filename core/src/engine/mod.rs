//! The protocol: it matches calls across ranks with no coordinator, and moves their data.
//!
//! The engine has no thread and never waits. Its owner calls [`Engine::start`]
//! and then [`Engine::progress`] until the handle is done. docs/architecture.md gives the rules.

mod abort;
mod absence;
mod call;
mod credit;
mod desk;
mod device;
mod edge;
mod exchange;
mod handle;
mod inquiry;
mod ledger;
mod meetings;
mod meter;
mod operation;
mod outbox;
mod place;

mod stamp;
mod task;
mod transfer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

pub use self::abort::Abort;
use self::abort::Aborts;
pub(crate) use self::call::Call;
use self::desk::Desk;
pub(crate) use self::exchange::{Exchange, Sum};
pub use self::handle::Handle;
use self::inquiry::Blocked;
pub use self::inquiry::Diagnosis;
pub(crate) use self::meetings::{Meeting, Meetings};
pub use self::meter::{PeerStats, Stats};
use self::operation::Counting;
pub use self::operation::{Operation, Outcome};
pub(crate) use self::place::{Place, Service};
use self::task::{Status, Task};
use crate::link::{Frame, Link};
use crate::wire::{Body, MAX_IN_FLIGHT, Message};
use crate::{Fault, Kind, Rank};
pub(crate) use bluefog_membership::{Participants, Scope as Among};

/// Messages received, and chunks sent to each peer, in one pass. Alternating in small batches
/// keeps a chunk in cache between being sent and being summed.
const BATCH: usize = 2;

/// The epoch of ranks that have ended for good.
pub(crate) const LAST_EPOCH: u64 = u64::MAX;

/// One rank's side of the protocol.
pub(crate) struct Engine {
    place: Arc<Place>,
    desk: Desk,
    tasks: FxHashMap<u64, Box<Task>>,
    next_id: u64,
    aborts: Aborts,
    /// A loss that the job does not survive. Every call meets it.
    fatal: Option<Fault>,
    blocked: Option<Blocked>,
    inquiries: u64,
    /// How many calls the program has ever made.
    calls: u64,
}

impl Engine {
    pub fn new(place: Arc<Place>, link: Box<dyn Link>) -> Self {
        let desk = Desk::new(place.rank, link);
        let (tasks, next_id, aborts, fatal, blocked, inquiries, calls) = Default::default();
        Self { place, desk, tasks, next_id, aborts, fatal, blocked, inquiries, calls }
    }

    /// Gives the operation its key and sends its first claims.
    pub fn start(&mut self, mut operation: Operation) -> Handle {
        let id = self.next_id;
        self.next_id += 1;
        self.calls += u64::from(!matches!(operation.counting, Counting::Serving(_)));
        tracing::trace!("rank {} starts {}", self.desk.rank, operation.signature);
        let (is_join, refusal) = (operation.kind() == Kind::Join, self.objection(&mut operation));
        let (task, handle) = Task::new(id, operation, self.place.clone(), &mut self.desk);
        let fault = self.abort_fault().filter(|_| task.is_abortable());
        let fault = self.fatal.clone().or(fault).or(refusal);
        self.tasks.insert(id, Box::new(task));
        if is_join && fault.is_none() {
            self.begin_joining(id);
        }
        self.with_task(id, |task, desk| fault.map(Err).or_else(|| task.begin(desk)));
        handle
    }

    /// Why the program cannot make another call now, if it cannot.
    fn objection(&self, operation: &mut Operation) -> Option<Fault> {
        let reason = match operation.counting {
            Counting::Serving(_) | Counting::Fixed(_) => return None,
            Counting::PerRank | Counting::PerEdge if self.desk.is_joining() => {
                // Its peers have been told that there will be no such call.
                (operation.counting, operation.among) = (Counting::OneSided, None);
                "another thread waits in join, so this rank can make no call".into()
            }
            _ if self.tasks.len() < MAX_IN_FLIGHT => return None,
            _ => format!("{MAX_IN_FLIGHT} calls are in flight, which is the limit; wait for some"),
        };
        Some(Fault::Refused { rank: self.desk.rank, reason })
    }

    /// Ends an operation without its result. Peers that depend on it get an error.
    pub fn abandon(&mut self, handle: &Handle) {
        self.give_up(handle, Fault::Abandoned { rank: self.desk.rank });
    }

    /// The same, for this reason.
    pub fn give_up(&mut self, handle: &Handle, fault: Fault) {
        self.with_task(handle.id, |task, desk| task.abandon(desk, fault));
    }

    pub fn epoch(&self) -> u64 {
        self.desk.ledger.epoch()
    }

    /// Starts counting calls afresh. Operations in flight go on; peers that wait for any other
    /// call of an earlier epoch are told that this rank has ended.
    pub fn begin_epoch(&mut self, epoch: u64) {
        self.desk.ledger.begin_epoch(epoch);
        self.place.roster.lock().begin_epoch(epoch);
        self.review_early();
    }

    fn tell_all(&mut self, message: &Message) {
        for peer in (0..self.place.size).filter(|&peer| peer != self.place.rank) {
            self.desk.outbox.send(peer, message.clone());
        }
    }

    fn review_early(&mut self) {
        for frame in std::mem::take(&mut self.desk.early).into_values().flatten() {
            self.handle(frame);
        }
    }

    /// Whether this rank has joined or ended, and so waits for as long as others have work.
    pub fn waits_for_workers(&self) -> bool {
        self.desk.is_joining() || self.epoch() == LAST_EPOCH
    }

    /// Whether anything of ours is unfinished.
    pub fn is_busy(&self) -> bool {
        !self.tasks.is_empty() || self.is_sending()
    }

    /// Whether a request may come at any time.
    pub fn is_serving(&self) -> bool {
        !self.place.services.lock().is_empty()
    }

    /// Whether a peer's request is being served, and not waiting for a lock.
    pub fn is_answering(&self) -> bool {
        self.tasks.values().any(|task| task.is_answering())
    }

    /// Whether any message has yet to leave.
    pub fn is_sending(&self) -> bool {
        !self.desk.outbox.is_empty()
    }

    /// Whether a waiting rank can rely on its bell.
    pub fn rings_bell(&self) -> bool {
        self.desk.outbox.link().rings_bell()
    }

    /// How long it could sleep now without slowing anything down.
    pub fn lull(&self, now: Instant) -> Duration {
        let lull = self.desk.outbox.link().lull(now);
        if lull.is_zero() || self.has_much_coming() { lull } else { Duration::ZERO }
    }

    /// If not, the senders will soon wait for credit, and every sleep adds to a round trip.
    pub(crate) fn has_much_coming(&self) -> bool {
        self.tasks.values().any(|task| task.transfer.has_much_coming(&self.desk.outbox))
    }

    /// Does a bounded amount of work. If it returns false, more needs news from a peer.
    pub fn progress(&mut self) -> bool {
        let mut moved = self.tend_nccl();
        for _ in 0..BATCH {
            let Some(frame) = self.desk.outbox.receive() else { break };
            self.handle(frame);
            moved = true;
        }
        let woken = std::mem::take(&mut *self.place.woken.lock());
        for id in woken {
            self.with_task(id, Task::advance);
            moved = true;
        }
        let mut start = 0;
        while let Some(peer) = self.desk.outbox.next_peer(start) {
            moved |= self.desk.outbox.flush(peer) | self.stream(peer);
            start = peer + 1;
        }
        while let Some((peer, fault)) = self.desk.outbox.pop_broken() {
            self.lose_nccl(&fault);
            self.with_each_task(|task, desk| task.lose_peer(desk, peer, &fault));
            moved = true;
        }
        moved
    }

    fn handle(&mut self, frame: Frame) {
        let key = frame.message.key;
        match frame.message.body {
            Body::Request(request) => {
                let mut operation = self.place.serve(frame.from, request);
                operation.counting = Counting::Serving(key);
                self.start(operation);
            }
            Body::Abort(abort) => self.hear_abort(frame.from, key.epoch, *abort),
            Body::AbortConfirmed => {
                self.aborts.unconfirmed = self.aborts.unconfirmed.saturating_sub(1)
            }
            Body::Revoke => self.desk.revoke(&frame),
            Body::NcclFailure(fault) => self.hear_nccl_failure(key.count, fault),
            Body::Joined { is_idle } => self.hear_joined(key.epoch, frame.from, is_idle),
            Body::Question => self.desk.answer_question(frame.from, key),
            Body::Answer(fault) => self.hear_answer(frame.from, key, fault),
            Body::Probe(probe) => self.hear_probe(&frame, probe),
            Body::Sighting { serial, calls, doing } => {
                self.hear_sighting(frame.from, serial, calls, doing)
            }
            _ => match self.desk.holders.get(&key) {
                Some(&id) => self.with_task(id, |task, desk| task.receive(desk, frame)),
                None => {
                    self.desk.handle_unheld(frame);
                    self.follow_into_nccl();
                }
            },
        }
    }

    /// Sends `peer` a batch of chunks. Returns whether anything changed.
    fn stream(&mut self, peer: Rank) -> bool {
        for round in 0..BATCH {
            let Some((id, key)) = self.desk.outbox.first_stream(peer) else { return round > 0 };
            let task = self.tasks.get_mut(&id);
            let (taken, more) = task.map_or((false, false), |task| {
                task.transfer.send_chunk(&mut self.desk.outbox, peer, key)
            });
            if !more {
                self.desk.outbox.end_stream(peer);
            }
            if taken {
                self.with_task(id, Task::advance);
            } else if more {
                return round > 0;
            }
        }
        true
    }

    /// Acts on a task, and retires it if that ends it.
    fn with_task(&mut self, id: u64, action: impl FnOnce(&mut Task, &mut Desk) -> Status) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        if let Some(result) = action(task, &mut self.desk)
            && let Some(task) = self.tasks.remove(&id)
        {
            task.retire(&mut self.desk, result);
            self.tend_joining();
        }
    }

    fn with_each_task(&mut self, action: impl Fn(&mut Task, &mut Desk) -> Status) {
        for id in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.with_task(id, &action);
        }
    }

    /// How many calls and messages the engine holds.
    pub fn backlog(&self) -> usize {
        self.tasks.len() + self.desk.holders.len() + self.desk.early.len()
    }
}
