//! How a running operation does without ranks that are draining or have been lost.

use bluefog_membership::{Rank, View};

use super::{Status, Task};
use crate::error::Fault;
use crate::operation::Counting;
use crate::state::EngineState;
use crate::wire::{Body, Message};

impl Task {
    /// Tells a new collective what is known, and asks about the rest.
    pub fn note_absences(&self, state: &mut EngineState) {
        if self.operation.scope.is_none() {
            return;
        }
        let (membership, mut participants) =
            (self.operation.call.context().membership(), self.operation.call.participants());
        participants.follow(membership.view());
        for (rank, is_idle) in membership.draining() {
            if !is_idle {
                self.ask_whether_absent(state, rank);
            } else if self.leaves_out_draining(state, rank) {
                participants.leave_out(rank);
            }
        }
    }

    fn leaves_out_draining(&self, state: &EngineState, rank: Rank) -> bool {
        self.operation.scope.iter().any(|scope| scope.leaves_out_draining(state.rank, rank))
    }

    pub fn is_of_epoch(&self, epoch: u64) -> bool {
        self.keys.first().is_some_and(|key| key.epoch == epoch)
    }

    /// `rank` is draining, but it may have made this call first.
    pub fn ask_whether_absent(&self, state: &mut EngineState, rank: Rank) {
        if self.leaves_out_draining(state, rank) {
            state.outbox.send(rank, Message::about(self.keys[0], Body::CallQuery));
        }
    }

    /// `rank` has begun to drain without making this call.
    pub fn do_without(&mut self, state: &mut EngineState, rank: Rank) -> Status {
        self.operation.call.participants().leave_out(rank);
        self.lose_peer(state, rank, &Fault::Draining { rank })
    }

    pub fn set_drain_order(&self, drain_order: [u64; 2]) {
        self.operation.call.0.drain_order.get_or_init(|| drain_order);
    }

    pub fn follow(&mut self, view: &View) {
        self.findings = None;
        if self.operation.scope.is_some() {
            self.operation.call.participants().follow(view);
        }
    }

    pub fn survive(&mut self, state: &mut EngineState, rank: Rank) -> Status {
        let fault = Fault::Absent { rank };
        // The other members have started again and wait for this one, so it must not wait for
        // another machine, which may be waiting for one of them.
        if self.operation.scope.is_some() && self.transfer.tolerates_absence() {
            self.transfer.break_off(&mut state.outbox, fault.clone());
        }
        self.lose_peer(state, rank, &fault)
    }

    /// Whether it serves a rank that has been lost, or builds a communicator before `attempt`.
    pub fn ends_with(&self, rank: Rank, attempt: u64) -> bool {
        match self.operation.counting {
            Counting::Serving(key) => key.tag == rank as u64,
            _ => self.connects_before(attempt),
        }
    }

    pub fn connects_before(&self, attempt: u64) -> bool {
        matches!(self.operation.counting, Counting::Fixed(key) if key.count < attempt)
    }
}
