//! A running operation: its keys, its current exchange, and the move from one to the next.

mod absences;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::edge::judge_stray;
use super::exchange::Exchange;
use super::inquiry::Inquiry;
use super::ledger::{JOIN_LANE, Record, edge_lane, lane};
use super::operation::{Counting, Operation, Outcome, Resumed};
use super::transfer::{Scope, Transfer};
use super::{Desk, Handle, Place};
use crate::link::Frame;
use crate::wire::{Body, Claim, Key, Message, Step};
use crate::{Fault, Kind, Rank};
use bluefog_membership::Snapshot;

/// More than any collective takes.
const STEPS_PER_PHASE: u32 = 100;

/// A task's result, or `None` while it runs.
pub(super) type Status = Option<Result<Outcome, Fault>>;

pub(super) struct Task {
    id: u64,
    operation: Operation,
    lane: u64,
    /// One key, or one for each directed edge if calls are counted per edge.
    keys: SmallVec<[Key; 1]>,
    next: Step,
    pub transfer: Transfer,
    pub inquiry: Option<Box<Inquiry>>,
    /// For each origin, the last probe that has been passed on.
    pub probes: FxHashMap<Rank, u64>,
}

/// The key in `lane` among `keys`, taking the lane's next if there is none.
fn hold_key(keys: &mut SmallVec<[Key; 1]>, desk: &mut Desk, id: u64, lane: u64) -> Key {
    keys.iter().copied().find(|key| key.lane == lane).unwrap_or_else(|| {
        let key = desk.ledger.take_key(lane);
        desk.holders.insert(key, id);
        keys.push(key);
        key
    })
}

impl Task {
    pub fn new(
        id: u64,
        operation: Operation,
        place: Arc<Place>,
        desk: &mut Desk,
    ) -> (Self, Handle) {
        let lane = if operation.kind() == Kind::Join {
            JOIN_LANE
        } else {
            lane(operation.name.as_deref())
        };
        let counting = operation.counting;
        let mut task = Self {
            id,
            operation,
            lane,
            keys: SmallVec::new(),
            next: Step::default(),
            transfer: Transfer::default(),
            inquiry: None,
            probes: FxHashMap::default(),
        };
        let mut history = 0;
        match counting {
            Counting::PerRank => {
                let key = hold_key(&mut task.keys, desk, id, lane);
                history = desk.ledger.add_to_history(key);
            }
            Counting::Serving(key) | Counting::Fixed(key) => task.move_to(desk, key),
            Counting::PerEdge => {
                let ([sources, destinations], rank) = (&task.operation.edges, desk.rank);
                let edges = sources.iter().map(|&peer| (peer, rank));
                for (sender, receiver) in edges.chain(destinations.iter().map(|&peer| (rank, peer)))
                {
                    hold_key(&mut task.keys, desk, id, edge_lane(lane, sender, receiver));
                }
            }
            Counting::OneSided => {}
        }
        let handle = task.operation.begin(place, id, task.keys.first().copied());
        if let Some(access) = task.operation.nccl_access() {
            desk.turns.join(id, history, access.clone(), task.operation.waker());
        }
        task.note_absences(desk);
        (task, handle)
    }

    /// Goes on under the key of a request.
    fn move_to(&mut self, desk: &mut Desk, key: Key) {
        self.give_up_keys(desk, None);
        desk.holders.insert(key, self.id);
        self.keys.push(key);
        (self.lane, self.next) = (key.lane, Step::default());
    }

    pub fn begin(&mut self, desk: &mut Desk) -> Status {
        match self.operation.check() {
            Ok(()) => self.advance(desk),
            Err(fault) => Some(Err(fault)),
        }
    }

    fn scoped<T>(
        &mut self,
        desk: &mut Desk,
        action: impl FnOnce(&mut Transfer, &mut Scope<'_>) -> T,
    ) -> T {
        let (signature, Desk { rank, outbox, turns, .. }) = (&self.operation.signature, desk);
        let stamp = self.operation.claimed_stamp();
        action(
            &mut self.transfer,
            &mut Scope { rank: *rank, id: self.id, signature, stamp, outbox, turns },
        )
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

    pub fn uses_gpu(&self) -> bool {
        self.operation.uses_gpu()
    }

    pub fn keeps_gpu_busy(&self) -> bool {
        self.operation.keeps_gpu_busy()
    }

    pub fn is_answering(&self) -> bool {
        matches!(self.operation.counting, Counting::Serving(_)) && self.next.number > 0
    }

    /// Runs until the operation needs news from a peer.
    pub fn advance(&mut self, desk: &mut Desk) -> Status {
        loop {
            let Some(answer) = self.scoped(desk, Transfer::advance) else {
                self.transfer.fence().into_iter().for_each(|fence| self.operation.announce(fence));
                return None;
            };
            match self.operation.resume(answer) {
                Resumed::Asked(exchange) => self.open(desk, exchange),
                Resumed::Parked => return None,
                Resumed::Returned(result) => return Some(result),
            }
        }
    }

    fn open(&mut self, desk: &mut Desk, exchange: Exchange) {
        if !exchange.requests.is_empty() {
            let key = desk.ledger.take_request_key(desk.rank);
            self.move_to(desk, key);
            for &(peer, request) in &exchange.requests {
                desk.outbox.send(peer, Message::about(key, Body::Request(request)));
            }
        }
        if self.operation.among.is_some() {
            let snapshot = self.operation.call.party().snapshot();
            self.next = if snapshot == self.next.snapshot {
                self.next
            } else {
                Step { snapshot, number: 0 }
            };
        }
        self.next.number = self.next.number.max(exchange.phase * STEPS_PER_PHASE);
        self.operation.stamp = exchange.stamp.unwrap_or(self.operation.stamp);
        // A collective forgives only the edges to other machines, which do not share its view.
        let snapshot = if exchange.forgives { Snapshot::default() } else { self.next.snapshot };
        self.transfer = Transfer::new(
            desk.rank,
            Step { snapshot, ..self.next },
            exchange,
            |sender, receiver| {
                let lane = match self.operation.counting {
                    Counting::PerEdge => edge_lane(self.lane, sender, receiver),
                    _ => self.lane,
                };
                hold_key(&mut self.keys, desk, self.id, lane)
            },
        );
        self.next.number += 1;
        self.transfer.admit(&mut desk.inflows, &desk.outbox);
        self.scoped(desk, Transfer::open);
        for index in 0..self.keys.len() {
            for frame in desk.early.remove(&self.keys[index]).into_iter().flatten() {
                self.handle(desk, frame);
            }
        }
    }

    /// Takes a message for one of this task's keys.
    pub fn receive(&mut self, desk: &mut Desk, frame: Frame) -> Status {
        // A client that withdraws must not be left in the queue for a lock.
        if let (Counting::Serving(_), Body::Refusal(fault)) =
            (self.operation.counting, &frame.message.body)
        {
            return Some(Err(fault.clone()));
        }
        self.handle(desk, frame);
        self.advance(desk)
    }

    fn handle(&mut self, desk: &mut Desk, frame: Frame) {
        let (key, step) = (frame.message.key, frame.message.step);
        let is_member =
            self.operation.among.iter().all(|among| among.includes(desk.rank, frame.from));
        if step.snapshot != if is_member { self.next.snapshot } else { Snapshot::default() } {
            return self.handle_other_view(desk, frame);
        } else if step.number >= self.next.number {
            return desk.keep_for_later(frame);
        }
        let is_current = step == self.transfer.step;
        if let Some(index) = self.transfer.find(frame.from, key).filter(|_| is_current) {
            self.scoped(desk, |transfer, scope| {
                transfer.handle(scope, index, frame.message.body, frame.payload)
            });
        } else if let Body::Claim(claim) = &frame.message.body
            && let Err(fault) = self.judge_stray(desk, &frame, claim)
        {
            if is_current {
                self.transfer.note_stray(fault.clone());
            }
            desk.refuse(&frame, fault);
        }
    }

    fn judge_stray(&self, desk: &Desk, frame: &Frame, claim: &Claim) -> Result<(), Fault> {
        let ours = (&self.operation.signature, self.operation.claimed_stamp());
        judge_stray(desk.rank, ours, frame.from, claim)
    }

    /// The sender has heard of other absences than this rank had when it last convened.
    fn handle_other_view(&mut self, desk: &mut Desk, frame: Frame) {
        let claim = if let Body::Claim(claim) = &frame.message.body { Some(claim) } else { None };
        match claim.filter(|claim| claim.is_binding()) {
            Some(claim) if !claim.signature.agrees_with(&self.operation.signature) => {
                if let Err(fault) = self.judge_stray(desk, &frame, claim) {
                    desk.refuse(&frame, fault);
                }
            }
            _ if frame.message.step.snapshot.may_follow(self.next.snapshot) => {
                desk.keep_for_later(frame)
            }
            Some(_) => desk.refuse(&frame, Fault::Regrouped),
            None => {}
        }
    }

    pub fn lose_peer(&mut self, desk: &mut Desk, peer: Rank, fault: &Fault) -> Status {
        self.transfer.lose_peer(peer, fault);
        self.advance(desk)
    }

    pub fn abandon(&mut self, desk: &mut Desk, fault: Fault) -> Status {
        self.transfer.withdraw(&mut desk.outbox, &fault);
        Some(Err(fault))
    }

    /// Answers whoever still waits on the keys.
    fn give_up_keys(&mut self, desk: &mut Desk, fault: Option<&Fault>) {
        self.transfer = Transfer::default();
        for key in self.keys.drain(..) {
            desk.holders.remove(&key);
            let (signature, fault) = (self.operation.signature.clone(), fault.cloned());
            let (among, stamp, next) =
                (self.operation.among.clone(), self.operation.claimed_stamp(), self.next);
            desk.ledger.record(Record { key, signature, among, stamp, next, fault });
            for frame in desk.early.remove(&key).into_iter().flatten() {
                desk.handle_unheld(frame);
            }
        }
    }

    /// Publishes the result.
    pub fn retire(mut self, desk: &mut Desk, result: Result<Outcome, Fault>) {
        desk.turns.leave(self.id);
        self.give_up_keys(desk, result.as_ref().err());
        self.operation.finish(result);
    }
}
