//! The running tasks of one rank: it hands each its messages, and retires those that end.
//!
//! Draining is here too, because the end of any task can let this rank's drain go on, and the end
//! of the drain begins a new epoch.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::state::{Drain, EngineState};
use crate::task::{Status, Task};
use crate::wire::{Body, Key, Message};
use crate::{Fault, Frame, Rank, RankContext};

/// Messages received, and chunks sent to each peer, in one pass. Alternating in small batches
/// keeps a chunk in cache between being sent and being summed.
pub(crate) const BATCH: usize = 2;

pub(crate) struct Tasks {
    pub context: Arc<RankContext>,
    pub state: EngineState,
    /// By id.
    pub running: FxHashMap<u64, Box<Task>>,
}

impl Tasks {
    /// Acts on a task, and retires it if that ends it.
    pub fn with(&mut self, id: u64, action: impl FnOnce(&mut Task, &mut EngineState) -> Status) {
        let Some(task) = self.running.get_mut(&id) else { return };
        if let Some(result) = action(task, &mut self.state)
            && let Some(task) = self.running.remove(&id)
        {
            task.retire(&mut self.state, result);
            self.advance_drain();
        }
    }

    /// The same for the task that holds `key`, if one does.
    pub fn with_holder(
        &mut self,
        key: Key,
        action: impl FnOnce(&mut Task, &mut EngineState) -> Status,
    ) {
        if let Some(&id) = self.state.holders.get(&key) {
            self.with(id, action);
        }
    }

    pub fn with_each(&mut self, action: impl Fn(&mut Task, &mut EngineState) -> Status) {
        for id in self.running.keys().copied().collect::<Vec<_>>() {
            self.with(id, &action);
        }
    }

    /// Hands a message of an exchange to its task. Returns false if no task holds its key.
    pub fn deliver(&mut self, frame: Frame) -> bool {
        let holder = self.state.holders.get(&frame.message.key).copied();
        match holder {
            Some(id) => self.with(id, |task, state| task.receive(state, frame)),
            None => self.state.handle_unheld(frame),
        }
        holder.is_some()
    }

    /// Sends `peer` a batch of chunks. Returns whether anything changed.
    pub fn stream(&mut self, peer: Rank) -> bool {
        for round in 0..BATCH {
            let Some((id, key)) = self.state.outbox.first_stream(peer) else { return round > 0 };
            let (taken, more) = self.running.get_mut(&id).map_or((false, false), |task| {
                task.transfer.send_chunk(&mut self.state.outbox, peer, key)
            });
            if !more {
                self.state.outbox.end_stream(peer);
            }
            if taken {
                self.with(id, Task::advance);
            } else if more {
                return round > 0;
            }
        }
        true
    }

    pub fn tell_all(&mut self, key: Key, body: Body) {
        let message = Message::about(key, body);
        for peer in (0..self.context.size()).filter(|&peer| peer != self.context.rank) {
            self.state.outbox.send(peer, message.clone());
        }
    }

    pub fn epoch(&self) -> u64 {
        self.state.log.epoch()
    }

    pub fn begin_epoch(&mut self, epoch: u64) {
        self.state.log.begin_epoch(epoch);
        self.context.membership.lock().begin_epoch(epoch);
        self.review_early();
    }

    /// Rejects the early messages whose calls this rank will now never make.
    fn review_early(&mut self) {
        for frame in std::mem::take(&mut self.state.early).into_values().flatten() {
            self.deliver(frame);
        }
    }

    /// The task `id` is this rank's drain.
    pub fn begin_drain(&mut self, id: u64) {
        let (epoch, is_idle) = (self.epoch(), self.is_idle_but_for(id));
        let earlier = self.context.membership().draining().count();
        // The drain itself counts as a call alike on all ranks.
        self.state.drain = Some(Drain { id, epoch, order: [self.state.log.calls, earlier as u64] });
        self.tell_all(Key::of_epoch(epoch), Body::Draining { is_idle });
        self.review_early();
        self.advance_drain();
    }

    fn is_idle_but_for(&self, id: u64) -> bool {
        self.running.iter().all(|(&other, task)| other == id || !task.is_counted())
    }

    /// Lets the drain go on once the rank's other calls have ended. However the drain ends, the
    /// epoch ends with it.
    fn advance_drain(&mut self) {
        let Some(Drain { id, epoch, order }) = self.state.drain else { return };
        let Some(task) = self.running.get(&id) else {
            self.state.drain = None;
            if self.epoch() == epoch {
                self.begin_epoch(epoch + 1);
            }
            return;
        };
        if self.is_idle_but_for(id) {
            task.set_drain_order(order);
            self.context.woken.lock().push(id);
        }
    }

    /// `rank` has begun to drain. Each collective in flight asks whether it made that call first.
    pub fn on_draining(&mut self, epoch: u64, rank: Rank, is_idle: bool) {
        self.context.membership.lock().add_draining(epoch, rank, is_idle);
        for task in self.running.values().filter(|task| task.is_of_epoch(epoch)) {
            task.ask_whether_absent(&mut self.state, rank);
        }
    }

    /// The answer to that: it did not, or its call failed. A rank can speak only of its own drain.
    pub fn on_call_query_reply(&mut self, from: Rank, key: Key, fault: Fault) {
        self.with_holder(key, |task, state| match fault {
            Fault::Draining { rank } if rank == from => task.do_without(state, rank),
            fault => task.abandon(state, fault),
        });
    }
}
