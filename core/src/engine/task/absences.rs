//! What a running operation makes of ranks that have joined or been lost.

use super::{Status, Task};
use crate::engine::operation::Counting;
use crate::engine::{Among, Desk};
use crate::wire::{Body, Message};
use crate::{Fault, Rank};

impl Task {
    /// Tells a new collective what is known, and asks about the rest.
    pub(super) fn note_absences(&self, desk: &mut Desk) {
        if self.operation.among.is_none() {
            return;
        }
        let (roster, mut party) =
            (self.operation.call.place().roster.lock(), self.operation.call.party());
        roster.lost.iter().for_each(|&rank| party.add_lost(rank));
        for (rank, is_idle) in roster.joined() {
            if !is_idle {
                self.ask_whether_absent(desk, rank);
            } else if self.minds_joining_of(desk, rank) {
                party.absent.insert(rank);
            }
        }
    }

    fn minds_joining_of(&self, desk: &Desk, rank: Rank) -> bool {
        let among = self.operation.among.as_ref().filter(|among| !matches!(among, Among::Living));
        among.is_some_and(|among| among.includes(desk.rank, rank))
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
        self.operation.call.party().absent.insert(rank);
        self.lose_peer(desk, rank, &Fault::Joined { rank })
    }

    pub fn hear_of_loss(&mut self, rank: Rank) {
        self.inquiry = None;
        self.operation.call.party().add_lost(rank);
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
