//! What a running operation makes of ranks that have joined or been lost.

use super::{Status, Task};
use crate::engine::Desk;
use crate::engine::operation::Counting;
use crate::wire::{Body, Message};
use crate::{Fault, Rank, View};

impl Task {
    /// Tells a new collective what is known, and asks about the rest.
    pub(super) fn note_absences(&self, desk: &mut Desk) {
        if self.operation.among.is_none() {
            return;
        }
        let (roster, mut party) =
            (self.operation.call.place().roster.lock(), self.operation.call.party());
        party.follow(roster.view());
        for (rank, is_idle) in roster.draining() {
            if !is_idle {
                self.ask_whether_absent(desk, rank);
            } else if self.minds_joining_of(desk, rank) {
                party.leave_out(rank);
            }
        }
    }

    fn minds_joining_of(&self, desk: &Desk, rank: Rank) -> bool {
        self.operation
            .among
            .as_ref()
            .is_some_and(|among| among.leaves_out_draining(desk.rank, rank))
    }

    pub fn is_of_epoch(&self, epoch: u64) -> bool {
        self.keys.first().is_some_and(|key| key.epoch == epoch)
    }

    /// `rank` has joined, but it may have made this call first.
    pub fn ask_whether_absent(&self, desk: &mut Desk, rank: Rank) {
        if self.minds_joining_of(desk, rank) {
            desk.outbox.send(rank, Message::about(self.keys[0], Body::Question));
        }
    }

    /// It has not.
    pub fn do_without(&mut self, desk: &mut Desk, rank: Rank) -> Status {
        self.operation.call.party().leave_out(rank);
        self.lose_peer(desk, rank, &Fault::Joined { rank })
    }

    pub fn set_standing(&self, standing: [u64; 2]) {
        self.operation.call.0.standing.get_or_init(|| standing);
    }

    pub fn follow(&mut self, view: &View) {
        self.inquiry = None;
        if self.operation.among.is_some() {
            self.operation.call.party().follow(view);
        }
    }

    pub fn survive(&mut self, desk: &mut Desk, rank: Rank) -> Status {
        let fault = Fault::Absent { rank };
        // The other members have started again and wait for this one, so it must not wait for
        // another machine, which may be waiting for one of them.
        if self.operation.among.is_some() && self.transfer.forgives() {
            self.transfer.break_off(&mut desk.outbox, fault.clone());
        }
        self.lose_peer(desk, rank, &fault)
    }

    /// Whether it serves a rank that has been lost, or builds a communicator before `attempt`.
    pub fn ends_with(&self, rank: Rank, attempt: u64) -> bool {
        match self.operation.counting {
            Counting::Serving(key) => key.lane == rank as u64,
            Counting::Fixed(key) => key.count < attempt,
            _ => false,
        }
    }
}
