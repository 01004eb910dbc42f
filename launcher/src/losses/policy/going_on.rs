//! The rules for a job that may go on without some of its ranks, and take new ones.

use std::ops::Range;
use std::time::Instant;

use bluefog_control::{News, Notice, Rank};
use bluefog_membership::{Change, Departure};

use super::{Decision, Policy};
use crate::losses::fault::Fault;
use crate::losses::liveness::Stage;
use crate::losses::survival::Occupant;
use crate::process::Exit;
use crate::words::counted;

impl Policy {
    /// What still runs once the members have finished can never enter the job.
    pub(super) fn handle_finish(&mut self, slot: Rank) {
        let Some(survival) = &mut self.survival else { return };
        if !std::mem::replace(&mut survival.has_finished, true) && survival.was_admitted(slot) {
            let discarded = (0..survival.occupants.len()).filter(|&it| self.is_discarded(it));
            let kills: Vec<_> = discarded.map(Decision::Kill).collect();
            self.decisions.extend(kills);
        }
    }

    /// The slot's rank has left, though its process may be slow to exit.
    pub(super) fn handle_leave(&mut self, now: Instant, slot: Rank) {
        let Some(occupant) = self.occupant(slot) else { return };
        occupant.farewell = Some(Notice::Left);
        if self.stopped_at.is_none() {
            self.write_off(now, Some(slot), Fault::Left(self.rank_in(slot)));
        }
    }

    /// Whether the job has finished without the slot's process.
    pub fn is_discarded(&self, slot: Rank) -> bool {
        self.survival.as_ref().is_some_and(|it| {
            let has_finished_members = (0..it.occupants.len()).any(|slot| it.was_admitted(slot));
            it.has_finished
                && has_finished_members
                && (it.occupants[slot].is_written_off || !it.was_admitted(slot))
        })
    }

    /// The members have agreed on something. Each of this bfrun's ranks says so.
    pub fn handle_news(&mut self, now: Instant, news: News) {
        let Some(survival) = self.survival.as_mut().filter(|_| self.stopped_at.is_none()) else {
            return;
        };
        survival.follow(&news);
        match news.change {
            Some(Change::Admission { arrivals, position, .. }) => {
                let members = counted(survival.count(), "rank");
                for (rank, _) in arrivals.into_iter().filter(|it| survival.note_arrival(it.1)) {
                    let notice = format!(
                        "rank {rank} has joined at step {}; going on with {members}",
                        position.step
                    );
                    self.decisions.push(Decision::GoOn(notice));
                }
            }
            Some(Change::Loss(loss)) if survival.remove(loss.rank, Some(loss.incarnation)) => {
                let slot = survival.slot_of(loss.incarnation);
                // The wrapper of any other will say how it has ended.
                if slot.is_none() || loss.departure == Departure::Evicted {
                    let may_return = survival.is_open() && survival.respawns == 0;
                    self.decisions.extend(slot.filter(|_| !may_return).map(Decision::Kill));
                    let fault = match loss.departure {
                        Departure::Left => Fault::Left(loss.rank),
                        _ => Fault::Reported { rank: loss.rank, reason: loss.reason },
                    };
                    self.write_off(now, slot, fault);
                }
            }
            _ => {}
        }
    }

    /// A founder can be done without once all have connected, and a newcomer always.
    pub(super) fn can_do_without(&self, slot: Rank, stage: Option<Stage>) -> bool {
        let survival = self.survival.as_ref().filter(|_| self.stopped_at.is_none());
        survival.is_some_and(|it| stage >= Some(Stage::Ready) || it.occupants[slot].is_newcomer)
    }

    /// Whether the job would go on if these slots were lost, as far as their own state tells.
    pub fn goes_on_without(&self, mut slots: Range<Rank>) -> bool {
        let has_started = |slot| match self.liveness.members.get(&slot) {
            Some(member) => self.can_do_without(slot, Some(member.stage)),
            None => self.can_do_without(
                slot,
                self.root_cause.initialized.contains(&slot).then_some(Stage::Ready),
            ),
        };
        self.survival.is_some() && self.stopped_at.is_none() && slots.all(has_started)
    }

    /// The slot's process has ended, and the job may go on without it.
    pub(super) fn handle_loss(&mut self, now: Instant, slot: Rank, fault: Fault) {
        self.handle_arrival(slot);
        self.root_cause.handle_exit(now, slot, Exit::SUCCESS);
        self.announce(slot, fault.to_string(), true);
        let is_discarded = self.is_discarded(slot);
        // After one that could not even get a rank, the next would fare no better.
        let is_final = matches!(fault, Fault::Left(_) | Fault::Unranked(Exit::Code(_)));
        let Some(survival) = &mut self.survival else { return };
        // It could have come back by itself, had it not been killed for the others' sake.
        let is_free =
            matches!(fault, Fault::Frozen { .. }) && survival.is_open() && survival.respawns == 0;
        let occupant = &mut survival.occupants[slot];
        occupant.is_replaced = !is_final && (is_free || survival.respawns > 0);
        survival.respawns -= u32::from(occupant.is_replaced && !is_free);
        if !occupant.is_written_off && !is_discarded {
            self.write_off(now, Some(slot), fault);
        }
    }

    /// The job is without this rank, or without the slot's. That stops it if too few are left.
    fn write_off(&mut self, now: Instant, slot: Option<Rank>, fault: Fault) {
        let Some(survival) = &mut self.survival else { return };
        if let Some(slot) = slot {
            let occupant = &mut survival.occupants[slot];
            occupant.is_written_off = true;
            if let (Some(rank), incarnation) = (occupant.rank, occupant.incarnation) {
                survival.remove(rank, incarnation);
            }
        }
        let (left, least) = (survival.count(), survival.terms.min_ranks);
        let was_member = slot.is_none_or(|slot| survival.was_admitted(slot));
        // The members let a rank leave only if enough stay, or come in its place.
        if left < least && was_member && !matches!(fault, Fault::Left(_)) {
            self.root_cause.forget_followers();
            return self.handle_fault(now, Fault::TooFew { loss: fault.into(), left, least });
        }
        let notice = survival.record(slot, fault);
        self.decisions.extend((was_member || left > 0).then_some(Decision::GoOn(notice)));
    }

    /// Whether to start the slot's program again, now that it has been cleaned up.
    pub fn take_respawn(&mut self, slot: Rank) -> bool {
        let is_running =
            self.stopped_at.is_none() && self.survival.iter().all(|it| !it.has_finished);
        let Some(occupant) = self.occupant(slot) else { return false };
        if !(std::mem::take(&mut occupant.is_replaced) && is_running) {
            return false;
        }
        *occupant = Occupant { is_newcomer: true, ..Occupant::default() };
        self.root_cause.restart(slot);
        true
    }

    /// The slot's rank has died with its wrapper.
    pub fn handle_killed_wrapper(&mut self, now: Instant, slot: Rank) {
        let fault = Fault::WrapperKilled(self.rank_in(slot));
        match self.can_do_without(slot, self.liveness.members.get(&slot).map(|it| it.stage)) {
            true => self.handle_loss(now, slot, fault),
            false => self.handle_fault(now, fault),
        }
        self.liveness.members.remove(&slot);
        self.kills.remove(&slot);
    }

    /// The host's ranks may be dead, or may go on without bfrun. The members find out which.
    pub fn handle_lost_host(&mut self, now: Instant, host: String, slots: Range<Rank>) {
        let fault = || Fault::HostLost { host: host.clone(), first_rank: slots.start };
        let goes_on = self.goes_on_without(slots.clone());
        let Some(survival) = self.survival.as_mut().filter(|_| goes_on) else {
            return self.handle_fault(now, fault());
        };
        // Either the members lack a majority, or it is this host that is cut off.
        if self.may_restart && !slots.clone().all(|slot| survival.is_gone(slot)) {
            return self.handle_fault(now, fault());
        }
        if slots.clone().all(|slot| survival.occupants[slot].is_out_of_reach) {
            return;
        }
        slots.clone().for_each(|slot| survival.occupants[slot].is_out_of_reach = true);
        let is_unwatched = survival.occupants.iter().all(|it| it.is_out_of_reach);
        let unreported = slots
            .clone()
            .filter(|&it| survival.is_gone(it) && !survival.occupants[it].is_written_off);
        let unreported: Vec<_> = unreported.collect();
        self.decisions.push(Decision::GoOn(format!(
            "lost contact with {host}; any ranks that still run there go on without bfrun"
        )));
        for slot in slots.clone() {
            self.liveness.members.remove(&slot);
            self.kills.remove(&slot);
            self.root_cause.handle_exit(now, slot, Exit::SUCCESS);
        }
        for slot in unreported {
            let rank = self.rank_in(slot);
            self.write_off(
                now,
                Some(slot),
                Fault::Reported { rank, reason: format!("rank {rank} died with {host}") },
            );
        }
        if is_unwatched {
            self.handle_fault(now, Fault::NoneLeft(fault().into()));
        }
    }
}
