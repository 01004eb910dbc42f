//! How the engine learns that ranks have been lost or have joined, and what it then does.
//!
//! An edge to an absent rank drops out of gossip. A collective starts again without it; see
//! `ops/collective.rs`.

use std::sync::Arc;

use super::task::Task;
use super::{Desk, Engine, stamp};
use crate::wire::{Body, Key, Message};
use crate::{Fault, Rank, View};

/// This rank's call of `join`.
pub(super) struct Joining {
    id: u64,
    epoch: u64,
    standing: [u64; 2],
}

impl Desk {
    pub(super) fn is_joining(&self) -> bool {
        self.joining.as_ref().is_some_and(|joining| joining.epoch == self.ledger.epoch())
    }

    /// Whether this rank has joined, and so will never make the call with this key.
    pub(super) fn has_joined_before(&self, key: Key) -> bool {
        self.is_joining() && key.epoch == self.ledger.epoch() && self.ledger.is_ahead(key)
    }

    pub(super) fn answer_question(&mut self, peer: Rank, key: Key) {
        let fault = match self.has_joined_before(key) {
            true => Some(Fault::Joined { rank: self.rank }),
            false => self.ledger.fault_of(key),
        };
        if let Some(fault) = fault {
            self.outbox.send(peer, Message::about(key, Body::Answer(fault)));
        }
    }
}

impl Engine {
    /// Whether the job goes on after a loss. All ranks choose the same, before their first call.
    pub fn set_survival(&mut self, survives: bool) {
        self.place.roster.lock().survives = survives;
        self.place.gpus.connection.set_survival(survives);
        self.desk.outbox.awaits_verdicts = survives;
    }

    /// `rank` has died. All ranks must hear of the same losses in the same order.
    pub fn lose(&mut self, rank: Rank, reason: &str) {
        let Some(view) = self.place.roster.lock().remove(rank) else { return };
        let survives = self.place.survives();
        let reason = crate::wire::shortened(reason.into());
        self.meter().stats.losses.push((rank, reason.clone()));
        let fault = if survives { Fault::Absent { rank } } else { Fault::Lost { rank, reason } };
        self.place.gpus.connection.lose_rank(view.number(), &fault);
        self.desk.outbox.cut_off(rank, fault.clone());
        self.desk.ledger.forgotten_stamp = stamp::pack(stamp::ANY_THREAD, u64::MAX);
        let attempt = self.place.gpus.connection.attempt();
        self.desk.early.retain(|key, frames| {
            frames.retain(|frame| frame.from != rank);
            let is_outdated = key.is_connection() && key.count < attempt;
            !frames.is_empty() && !is_outdated
        });
        if !survives {
            self.fatal.get_or_insert(fault.clone());
        }
        // Every call hears before any goes on, since one's end can let another start.
        self.tasks.values_mut().for_each(|task| task.follow(&view));
        self.with_each_task(|task, desk| match survives && !task.ends_with(rank, attempt) {
            true => task.survive(desk, rank),
            false => task.abandon(desk, fault.clone()),
        });
        self.place.services.lock().values().for_each(|service| service.release(Some(rank)));
    }

    /// The latest view.
    pub fn view(&self) -> Arc<View> {
        self.place.roster.lock().view().clone()
    }

    /// The task `id` is this rank's `join`.
    pub(super) fn begin_joining(&mut self, id: u64) {
        let (epoch, is_idle) = (self.epoch(), self.is_idle_but_for(id));
        let earlier = self.place.roster.lock().draining().count();
        // The call of `join` itself counts alike on all ranks.
        let standing = [self.desk.ledger.calls, earlier as u64];
        self.desk.joining = Some(Joining { id, epoch, standing });
        self.tell_all(&Message::about(Key::of_epoch(epoch), Body::Joined { is_idle }));
        self.review_early();
        self.tend_joining();
    }

    fn is_idle_but_for(&self, id: u64) -> bool {
        self.tasks.iter().all(|(&other, task)| other == id || !task.is_counted())
    }

    /// After a task has ended. However `join` ends, the epoch ends with it.
    pub(super) fn tend_joining(&mut self) {
        let Some(Joining { id, epoch, standing }) = self.desk.joining else { return };
        if !self.tasks.contains_key(&id) {
            self.desk.joining = None;
            if self.epoch() == epoch {
                self.begin_epoch(epoch + 1);
            }
        } else if self.is_idle_but_for(id) {
            self.tasks[&id].set_standing(standing);
            self.place.woken.lock().push(id);
        }
    }

    pub(super) fn hear_joined(&mut self, epoch: u64, rank: Rank, is_idle: bool) {
        self.place.roster.lock().add_draining(epoch, rank, is_idle);
        for task in self.tasks.values().filter(|task| task.is_of_epoch(epoch)) {
            task.ask_whether_absent(&mut self.desk, rank);
        }
    }

    /// A rank can speak only of its own joining.
    pub(super) fn hear_answer(&mut self, from: Rank, key: Key, fault: Fault) {
        if let Some(&id) = self.desk.holders.get(&key) {
            self.with_task(id, |task: &mut Task, desk| match fault {
                Fault::Joined { rank } if rank == from => task.do_without(desk, rank),
                fault => task.abandon(desk, fault),
            });
        }
    }
}
