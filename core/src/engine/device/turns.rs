//! The order in which a rank launches NCCL groups: that in which it started the calls.
//!
//! An edge uses NCCL only if its ends have started equally many calls before, so all launches
//! follow one order, and the earliest unfinished group can always finish. What remains is that a
//! rank may put off a launch, on which a peer counts, for another peer that has yet to make its
//! call and cannot. So once a launch is overdue, the calls up to it are *hurried*: they take back
//! the tickets that no peer has seen, and offer no more.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::gpu::Access;

const LEAST_PATIENCE: Duration = Duration::from_millis(10);
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(16);

struct Turn {
    id: u64,
    history: u64,
    access: Arc<Access>,
    waker: Waker,
    /// Whether its current step has offered tickets, and not launched yet.
    is_bound: bool,
    is_hurried: bool,
    /// Since when a peer has counted on that launch.
    owed_since: Option<Instant>,
}

/// The calls that may still launch a group.
pub(in crate::engine) struct Turns {
    queue: VecDeque<Turn>,
    patience: Duration,
}

impl Default for Turns {
    fn default() -> Self {
        Self { queue: VecDeque::new(), patience: FIRST_PATIENCE }
    }
}

impl Turns {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn join(&mut self, id: u64, history: u64, access: Arc<Access>, waker: Waker) {
        let (is_bound, is_hurried, owed_since) = Default::default();
        self.queue.push_back(Turn { id, history, access, waker, is_bound, is_hurried, owed_since });
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.queue.binary_search_by_key(&id, |turn| turn.id).ok()
    }

    fn get(&mut self, id: u64) -> Option<&mut Turn> {
        self.position(id).and_then(|index| self.queue.get_mut(index))
    }

    pub fn leave(&mut self, id: u64) {
        let position = self.position(id);
        position.and_then(|index| self.queue.remove(index));
        if let (Some(0), Some(next)) = (position, self.queue.front()) {
            next.waker.wake_by_ref();
        }
    }

    /// Lets a step offer tickets, if the call still has a turn. Gives their history.
    pub fn bind(&mut self, id: u64) -> Option<u64> {
        let turn = self.get(id)?;
        turn.is_bound = true;
        Some(turn.history)
    }

    /// A peer has matched a ticket of the call.
    pub fn owe(&mut self, id: u64) {
        if let Some(turn) = self.get(id) {
            turn.owed_since.get_or_insert_with(Instant::now);
        }
    }

    /// The step has launched all that it is going to.
    pub fn unbind(&mut self, id: u64, is_last: bool) {
        match self.get(id) {
            Some(turn) if !is_last && !turn.is_hurried => {
                (turn.is_bound, turn.owed_since) = (false, None);
            }
            _ => self.leave(id),
        }
    }

    pub fn is_first(&self, id: u64) -> bool {
        self.queue.front().is_some_and(|turn| turn.id == id)
    }

    pub fn is_hurried(&self, id: u64) -> bool {
        self.position(id).is_some_and(|index| self.queue[index].is_hurried)
    }

    /// Hurries the calls up to the last one that is overdue. Time spent waiting for their work on
    /// the GPU does not count, since that always ends.
    pub fn tend(&mut self, now: Instant) {
        let (mut is_working, mut overdue) = (false, None);
        for turn in &mut self.queue {
            is_working |= turn.access.is_working();
            match &mut turn.owed_since {
                Some(since) if is_working => *since = now,
                Some(since) if !turn.is_hurried && now > *since + self.patience => {
                    overdue = Some(turn.id);
                }
                _ => {}
            }
        }
        if let Some(last) = overdue {
            self.queue.retain(|turn| turn.id > last || turn.is_bound);
            for turn in self.queue.iter_mut().take_while(|turn| turn.id <= last) {
                turn.is_hurried = true;
                turn.waker.wake_by_ref();
            }
        }
    }

    /// A peer whose ticket was revoked has made its call. If its order was ours it was probably
    /// just slow, and more patience would have kept the edge on NCCL. If not, waiting was useless.
    pub fn learn(&mut self, was_in_order: bool) {
        let patience = if was_in_order { self.patience * 2 } else { self.patience / 4 };
        self.patience = patience.clamp(LEAST_PATIENCE, MOST_PATIENCE);
    }
}
