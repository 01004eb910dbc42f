//! The order in which a rank launches NCCL groups: that in which it started the calls.
//!
//! An edge uses NCCL only if its ends have started equally many calls before, so all launches
//! follow one order, and the earliest unfinished group can always finish. One deadlock remains:
//! rank A delays a launch until C makes its call, B waits for that launch, and C waits for
//! B. So when a launch has been put off for too long, the calls up to it become
//! *overdue*: they take back the offers that no peer has seen, and offer no more. The same goes for
//! a call whose launch the program itself waits for, since a peer may be waiting for the program.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::work::Access;

const LEAST_PATIENCE: Duration = Duration::from_millis(10);
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(16);

struct Entry {
    id: u64,
    history: u64,
    access: Arc<Access>,
    waker: Waker,
    /// Whether its current step has made offers, and not launched yet.
    has_offers: bool,
    is_overdue: bool,
    /// Whether the program waits for all its launches.
    is_urgent: bool,
    /// Since when a peer, or the program, has counted on that launch.
    owed_since: Option<Instant>,
}

/// The calls that may still launch a group.
pub(crate) struct LaunchQueue {
    queue: VecDeque<Entry>,
    patience: Duration,
}

impl Default for LaunchQueue {
    fn default() -> Self {
        Self { queue: VecDeque::new(), patience: FIRST_PATIENCE }
    }
}

impl LaunchQueue {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn enter(&mut self, id: u64, history: u64, access: Arc<Access>, waker: Waker) {
        let (has_offers, is_overdue, is_urgent, owed_since) = Default::default();
        let entry =
            Entry { id, history, access, waker, has_offers, is_overdue, is_urgent, owed_since };
        self.queue.push_back(entry);
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.queue.binary_search_by_key(&id, |entry| entry.id).ok()
    }

    fn get(&mut self, id: u64) -> Option<&mut Entry> {
        self.position(id).and_then(|index| self.queue.get_mut(index))
    }

    pub fn leave(&mut self, id: u64) {
        let position = self.position(id);
        position.and_then(|index| self.queue.remove(index));
        if let (Some(0), Some(next)) = (position, self.queue.front()) {
            next.waker.wake_by_ref();
        }
    }

    /// Lets a step make offers, if the call is still in the queue. Gives the call's history.
    pub fn begin_step(&mut self, id: u64) -> Option<u64> {
        let entry = self.get(id)?;
        entry.has_offers = true;
        Some(entry.history.max(1))
    }

    /// A peer has matched an offer of the call.
    pub fn owe(&mut self, id: u64) {
        if let Some(entry) = self.get(id) {
            entry.owed_since.get_or_insert_with(Instant::now);
        }
    }

    /// The program waits for the call to leave the queue. Returns whether it has.
    pub fn urge(&mut self, id: u64) -> bool {
        self.get(id).map(|entry| entry.is_urgent = true).is_none()
    }

    /// The step has launched all that it is going to.
    pub fn end_step(&mut self, id: u64, is_last: bool) {
        match self.get(id) {
            Some(entry) if !is_last && !entry.is_overdue => {
                (entry.has_offers, entry.owed_since) = (false, None);
            }
            _ => self.leave(id),
        }
    }

    pub fn is_first(&self, id: u64) -> bool {
        self.queue.front().is_some_and(|entry| entry.id == id)
    }

    pub fn is_overdue(&self, id: u64) -> bool {
        self.position(id).is_some_and(|index| self.queue[index].is_overdue)
    }

    /// Marks as overdue all calls up to the last one that is late. Time spent waiting for their
    /// work on the GPU does not count, since that always ends. Nor does time spent connecting.
    pub fn check_deadlines(&mut self, now: Instant, is_connecting: bool) {
        let (mut is_working, mut overdue) = (is_connecting, None);
        for entry in &mut self.queue {
            entry.owed_since = entry.owed_since.or(entry.is_urgent.then_some(now));
            is_working |= entry.access.is_working();
            match &mut entry.owed_since {
                Some(since) if is_working => *since = now,
                Some(since) if !entry.is_overdue && now > *since + self.patience => {
                    overdue = Some(entry.id);
                }
                _ => {}
            }
        }
        if let Some(last) = overdue {
            self.queue.retain(|entry| entry.id > last || entry.has_offers);
            for entry in self.queue.iter_mut().take_while(|entry| entry.id <= last) {
                entry.is_overdue = true;
                entry.waker.wake_by_ref();
            }
        }
    }

    /// A peer whose offer was revoked has made its call. If its order was ours it was probably
    /// just slow, and more patience would have kept the edge on NCCL. If not, waiting was useless.
    pub fn adapt_patience(&mut self, was_in_order: bool) {
        let patience = if was_in_order { self.patience * 2 } else { self.patience / 4 };
        self.patience = patience.clamp(LEAST_PATIENCE, MOST_PATIENCE);
    }
}
