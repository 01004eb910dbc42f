//! Ending all ranks' calls because one rank's program has failed, as a notebook's cell may.
//!
//! Ranks may have passed different numbers of epochs by then, so an abort applies to a
//! *generation*, which is the upper half of an epoch. Each rank goes on to the next when it resumes.

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::wire::{Body, Key, Message};
use crate::{Fault, Rank};

const GENERATION_SHIFT: u32 = 32;

/// One rank's word that its program has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Abort {
    /// That rank.
    pub rank: Rank,
    /// What the other ranks' errors say.
    pub reason: String,
    /// For their programs, which choose when to resume.
    pub note: String,
}

impl Abort {
    fn fault(&self) -> Fault {
        Fault::Aborted { rank: self.rank, reason: self.reason.clone() }
    }
}

#[derive(Default)]
pub(super) struct Aborts {
    /// The last generation to have been aborted, and by whom.
    generation: u64,
    heard: Vec<Abort>,
    /// Notices of ours that peers have yet to confirm.
    pub unconfirmed: usize,
}

impl Engine {
    /// How many times the job has resumed.
    pub fn generation(&self) -> u64 {
        self.epoch() >> GENERATION_SHIFT
    }

    /// The aborts since this rank last resumed.
    pub fn aborts(&self) -> &[Abort] {
        if self.aborts.generation < self.generation() { &[] } else { &self.aborts.heard }
    }

    /// What a call meets now, if the job is aborted.
    pub(super) fn abort_fault(&self) -> Option<Fault> {
        self.aborts().first().map(Abort::fault)
    }

    /// Fails every rank's calls until it resumes. Windows are still served.
    pub fn abort(&mut self, reason: &str, note: &str) {
        let (rank, epoch) = (self.desk.rank, self.epoch());
        let [reason, note] = [reason, note].map(|text| crate::wire::shortened(text.into()));
        let abort = Abort { rank, reason, note };
        self.tell_all(&Message::about(Key::of_epoch(epoch), Body::Abort(Box::new(abort.clone()))));
        self.aborts.unconfirmed += self.view().members().count() - 1;
        self.take_abort(epoch, abort);
    }

    /// Whether every peer knows of this rank's aborts.
    pub fn is_abort_confirmed(&self) -> bool {
        self.aborts.unconfirmed == 0
    }

    /// After an abort, begins the epoch in which all ranks that resume meet again.
    pub fn resume(&mut self) {
        if !self.aborts().is_empty() {
            self.begin_epoch((self.aborts.generation + 1) << GENERATION_SHIFT);
        }
    }

    pub(super) fn hear_abort(&mut self, peer: Rank, epoch: u64, abort: Abort) {
        self.desk.outbox.send(peer, Message::about(Key::of_epoch(epoch), Body::AbortConfirmed));
        self.take_abort(epoch, abort);
    }

    fn take_abort(&mut self, epoch: u64, abort: Abort) {
        let generation = epoch >> GENERATION_SHIFT;
        if generation < self.generation().max(self.aborts.generation) {
            return;
        }
        if generation > self.aborts.generation {
            (self.aborts.generation, self.aborts.heard) = (generation, Vec::new());
        }
        self.with_each_task(|task, desk| {
            task.is_abortable().then(|| task.abandon(desk, abort.fault()))?
        });
        if self.aborts.heard.is_empty() {
            self.place.services.lock().values().for_each(|service| service.release(None));
        }
        self.aborts.heard.push(abort);
    }
}
