//! Ending all ranks' calls because one rank's program has failed, as a notebook's cell may.
//!
//! The ranks may be in different epochs by then. So an abort applies to a *generation*, which is
//! the upper half of the epoch's number. Each rank goes on to the next generation when it resumes.

use crate::tasks::Tasks;
use crate::wire::{Abort, Body, Key, shortened};

const GENERATION_SHIFT: u32 = 32;

pub(crate) fn first_epoch_of(generation: u64) -> u64 {
    generation << GENERATION_SHIFT
}

pub(crate) fn generation_of(epoch: u64) -> u64 {
    epoch >> GENERATION_SHIFT
}

#[derive(Default)]
pub(crate) struct Aborts {
    /// The last generation that was aborted, and the notices of the ranks that did so.
    generation: u64,
    heard: Vec<Abort>,
    /// How many of this rank's notices the peers have yet to confirm.
    pub unconfirmed: usize,
}

impl Aborts {
    /// The aborts that still hold for a rank in `epoch`.
    pub fn in_force(&self, epoch: u64) -> &[Abort] {
        if self.generation < generation_of(epoch) { &[] } else { &self.heard }
    }

    /// Aborts this rank's calls, and tells all others.
    pub fn raise(&mut self, tasks: &mut Tasks, reason: &str, note: &str) {
        let [reason, note] = [reason, note].map(|text| shortened(text.into()));
        let (abort, epoch) = (Abort { rank: tasks.state.rank, reason, note }, tasks.epoch());
        tasks.tell_all(Key::of_epoch(epoch), Body::Abort(Box::new(abort.clone())));
        self.unconfirmed += tasks.context.membership().view().members().count() - 1;
        self.apply(tasks, epoch, abort);
    }

    /// Ends the calls in flight, unless the notice is of an earlier generation.
    pub fn apply(&mut self, tasks: &mut Tasks, epoch: u64, abort: Abort) {
        let generation = generation_of(epoch);
        if generation < generation_of(tasks.epoch()).max(self.generation) {
            return;
        }
        if generation > self.generation {
            (self.generation, self.heard) = (generation, Vec::new());
        }
        tasks.with_each(|task, state| {
            task.is_abortable().then(|| task.abandon(state, abort.fault()))?
        });
        if self.heard.is_empty() {
            tasks.context.release_locks(None);
        }
        self.heard.push(abort);
    }

    pub fn resume(&self, tasks: &mut Tasks) {
        if !self.in_force(tasks.epoch()).is_empty() {
            tasks.begin_epoch(first_epoch_of(self.generation + 1));
        }
    }
}
