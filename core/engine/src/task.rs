//! A running operation: its keys, its current exchange, and the move from one to the next.

mod absences;

use std::sync::Arc;

use bluefog_membership::{Rank, Snapshot};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::call::Ring;
use crate::call_log::{DRAIN_TAG, Record, edge_tag, tag};
use crate::diagnosis::Findings;
use crate::exchange::Exchange;
use crate::operation::{Counting, Operation, Resumed};
use crate::state::EngineState;
use crate::transfer::{Transfer, TransferContext};
use crate::validate::validate_stray;
use crate::wire::{Body, Header, Key, Message, Step};
use crate::{DeviceCall, DevicePayloads, Fault, Frame, Handle, Kind, Outcome, RankContext};

/// More than any collective takes.
const STEPS_PER_PHASE: u32 = 100;

/// A task's result, or `None` while it runs.
pub(crate) type Status = Option<Result<Outcome, Fault>>;

pub(crate) struct Task {
    id: u64,
    operation: Operation,
    tag: u64,
    /// One key, or one for each directed edge if calls are counted per edge.
    keys: SmallVec<[Key; 1]>,
    next: Step,
    pub transfer: Transfer,
    pub findings: Option<Box<Findings>>,
    /// For each origin, the last probe that has been passed on.
    pub probes: FxHashMap<Rank, u64>,
}

/// The key in `tag` among `keys`, taking the tag's next if there is none.
fn hold_key(keys: &mut SmallVec<[Key; 1]>, state: &mut EngineState, id: u64, tag: u64) -> Key {
    keys.iter().copied().find(|key| key.tag == tag).unwrap_or_else(|| {
        let key = state.log.take_key(tag);
        state.holders.insert(key, id);
        keys.push(key);
        key
    })
}

impl Task {
    pub fn new(
        id: u64,
        operation: Operation,
        context: Arc<RankContext>,
        state: &mut EngineState,
    ) -> (Self, Handle) {
        let (is_drain, counting) = (operation.kind() == Kind::Drain, operation.counting);
        let (name, subgroup) = (operation.name.as_deref(), operation.subgroup.as_deref());
        let tag = if is_drain { DRAIN_TAG } else { tag(name, subgroup) };
        let (keys, next, transfer, findings, probes) = Default::default();
        let mut task = Self { id, operation, tag, keys, next, transfer, findings, probes };
        let mut history = 0;
        match counting {
            Counting::PerRank => {
                let key = hold_key(&mut task.keys, state, id, tag);
                history = state.log.add_to_history(key, task.operation.subgroup.is_some());
            }
            Counting::Serving(key) | Counting::Fixed(key) => task.move_to(state, key),
            Counting::PerEdge => {
                let ([sources, destinations], rank) = (&task.operation.edges, state.rank);
                let edges = sources.iter().map(|&peer| (peer, rank));
                for (sender, receiver) in edges.chain(destinations.iter().map(|&peer| (rank, peer)))
                {
                    hold_key(&mut task.keys, state, id, edge_tag(tag, sender, receiver));
                }
            }
            Counting::OneSided => {}
        }
        let handle = task.operation.begin(context, id, task.keys.first().copied());
        if let Some(device) = task.operation.device() {
            device.start(id, history, task.operation.waker());
        }
        (task, handle)
    }

    /// Goes on under the key of a request.
    fn move_to(&mut self, state: &mut EngineState, key: Key) {
        self.give_up_keys(state, None);
        state.holders.insert(key, self.id);
        self.keys.push(key);
        (self.tag, self.next) = (key.tag, Step::default());
    }

    pub fn begin(&mut self, state: &mut EngineState) -> Status {
        match self.operation.check() {
            Ok(()) => self.advance(state),
            Err(fault) => Some(Err(fault)),
        }
    }

    fn with_transfer<T>(
        &mut self,
        state: &mut EngineState,
        action: impl FnOnce(&mut Transfer, &mut TransferContext<'_>) -> T,
    ) -> T {
        let (signature, EngineState { rank, outbox, .. }) = (&self.operation.signature, state);
        let stamp = self.operation.header_stamp();
        let context = &mut TransferContext { rank: *rank, id: self.id, signature, stamp, outbox };
        action(&mut self.transfer, context)
    }

    pub fn is_abortable(&self) -> bool {
        !self.operation.survives_abort && !matches!(self.operation.counting, Counting::Serving(_))
    }

    /// Whether it is a call that the programs of other ranks make too.
    pub fn is_counted(&self) -> bool {
        matches!(self.operation.counting, Counting::PerRank | Counting::PerEdge)
    }

    pub fn title(&self) -> String {
        self.operation.title()
    }

    pub fn device(&self) -> Option<&dyn DeviceCall> {
        self.operation.device()
    }

    pub fn is_answering(&self) -> bool {
        matches!(self.operation.counting, Counting::Serving(_)) && self.next.number > 0
    }

    /// Runs until the operation needs news from a peer.
    pub fn advance(&mut self, state: &mut EngineState) -> Status {
        loop {
            let answer = self.with_transfer(state, Transfer::advance)?;
            if std::mem::take(&mut self.transfer.has_met_device) {
                self.operation.call.set_has_met_device(true);
            }
            match self.operation.resume(answer) {
                Resumed::Asked(exchange, device) => self.open(state, exchange, device),
                Resumed::Parked => return None,
                Resumed::Returned(result) => return Some(result),
            }
        }
    }

    fn open(
        &mut self,
        state: &mut EngineState,
        exchange: Exchange,
        device: Option<Box<dyn DevicePayloads>>,
    ) {
        if !exchange.requests.is_empty() {
            let key = state.log.take_request_key(state.rank);
            self.move_to(state, key);
            for &(peer, request) in &exchange.requests {
                state.outbox.send(peer, Message::about(key, Body::Request(request)));
            }
        }
        if self.operation.scope.is_some() {
            let snapshot = self.operation.call.participants().snapshot();
            if snapshot != self.next.snapshot {
                self.next = Step { snapshot, number: 0 };
            }
        }
        self.next.number = self.next.number.max(exchange.phase * STEPS_PER_PHASE);
        self.operation.stamp = exchange.stamp.unwrap_or(self.operation.stamp);
        // A collective forgives only the edges to other machines, which do not share its view.
        let snapshot =
            if exchange.tolerates_absence { Snapshot::default() } else { self.next.snapshot };
        let (rank, step) = (state.rank, Step { snapshot, ..self.next });
        self.transfer = Transfer::new(rank, step, exchange, device, |sender, receiver| {
            let tag = match self.operation.counting {
                Counting::PerEdge => edge_tag(self.tag, sender, receiver),
                _ => self.tag,
            };
            hold_key(&mut self.keys, state, self.id, tag)
        });
        self.next.number += 1;
        self.transfer.admit(&mut state.inflows, &state.outbox);
        self.with_transfer(state, Transfer::open);
        for index in 0..self.keys.len() {
            for frame in state.early.remove(&self.keys[index]).into_iter().flatten() {
                self.handle(state, frame);
            }
        }
    }

    /// Takes a message for one of this task's keys.
    pub fn receive(&mut self, state: &mut EngineState, frame: Frame) -> Status {
        // A client that withdraws must not be left in the queue for a lock.
        if let (Counting::Serving(_), Body::Reject(fault)) =
            (self.operation.counting, &frame.message.body)
        {
            return Some(Err(fault.clone()));
        }
        self.handle(state, frame);
        self.advance(state)
    }

    fn handle(&mut self, state: &mut EngineState, frame: Frame) {
        let (key, step) = (frame.message.key, frame.message.step);
        let is_member =
            self.operation.scope.iter().all(|scope| scope.includes(state.rank, frame.from));
        if step.snapshot != if is_member { self.next.snapshot } else { Snapshot::default() } {
            return self.handle_other_view(state, frame);
        } else if step.number >= self.next.number {
            return state.keep_for_later(frame);
        }
        let is_current = step == self.transfer.step;
        if let Some(index) = self.transfer.find(frame.from, key).filter(|_| is_current) {
            self.with_transfer(state, |transfer, cx| {
                transfer.handle(cx, index, frame.message.body, frame.payload)
            });
        } else if let Body::Header(header) = &frame.message.body
            && let Err(fault) = self.validate_stray(state.rank, frame.from, header)
        {
            if is_current {
                self.transfer.note_stray(fault.clone());
            }
            state.reject(&frame, fault);
        }
    }

    fn validate_stray(&self, rank: Rank, peer: Rank, header: &Header) -> Result<(), Fault> {
        let ours = (&self.operation.signature, self.operation.header_stamp());
        validate_stray(rank, ours, peer, header)
    }

    /// The sender has heard of other absences than this rank had at its last snapshot.
    fn handle_other_view(&mut self, state: &mut EngineState, frame: Frame) {
        let header =
            if let Body::Header(header) = &frame.message.body { Some(header) } else { None };
        match header.filter(|header| header.expects_reply()) {
            Some(header) if !header.signature.agrees_with(&self.operation.signature) => {
                if let Err(fault) = self.validate_stray(state.rank, frame.from, header) {
                    state.reject(&frame, fault);
                }
            }
            _ if frame.message.step.snapshot.may_follow(self.next.snapshot) => {
                state.keep_for_later(frame)
            }
            Some(_) => state.reject(&frame, Fault::Restarted),
            None => {}
        }
    }

    pub fn lose_peer(&mut self, state: &mut EngineState, peer: Rank, fault: &Fault) -> Status {
        self.transfer.lose_peer(peer, fault);
        self.advance(state)
    }

    pub fn abandon(&mut self, state: &mut EngineState, fault: Fault) -> Status {
        self.transfer.withdraw(&mut state.outbox, &fault);
        Some(Err(fault))
    }

    /// Answers whoever still waits on the keys.
    fn give_up_keys(&mut self, state: &mut EngineState, fault: Option<&Fault>) {
        self.transfer = Transfer::default();
        for key in self.keys.drain(..) {
            state.holders.remove(&key);
            let (signature, fault) = (self.operation.signature.clone(), fault.cloned());
            let (scope, stamp, next) =
                (self.operation.scope.clone(), self.operation.header_stamp(), self.next);
            state.log.record(Record { key, signature, scope, stamp, next, fault });
            for frame in state.early.remove(&key).into_iter().flatten() {
                state.handle_unheld(frame);
            }
        }
    }

    /// Publishes the result.
    pub fn retire(mut self, state: &mut EngineState, result: Result<Outcome, Fault>) {
        if let Some(device) = self.device() {
            device.end(result.as_ref().err());
        }
        if let Some(&Ring { previous, next, len }) = self.operation.call.0.ring.get() {
            state.outbox.meter.peer(previous).received += len;
            state.outbox.meter.peer(next).sent += len;
        }
        self.give_up_keys(state, result.as_ref().err());
        self.operation.finish(result);
    }
}
