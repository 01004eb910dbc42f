//! Idle blocks of memory, of whatever kind, by size and age.

use std::collections::VecDeque;
use std::ops::RangeBounds;
use std::time::{Duration, Instant};

const PAGE: usize = 4096;

/// Blocks of type `T` that wait to be used again.
pub struct FreeList<T> {
    /// Each with its capacity; oldest first.
    idle: VecDeque<(T, usize, Instant)>,
    /// The capacity of all of them.
    pub bytes: usize,
}

impl<T> Default for FreeList<T> {
    fn default() -> Self {
        Self { idle: VecDeque::new(), bytes: 0 }
    }
}

impl<T> FreeList<T> {
    /// Adds a block, which counts as idle from now.
    pub fn put(&mut self, capacity: usize, block: T) {
        self.bytes += capacity;
        self.idle.push_back((block, capacity, Instant::now()));
    }

    /// The smallest block whose capacity is in the range, and that capacity. Of equals, the newest.
    pub fn take(&mut self, capacities: impl RangeBounds<usize>) -> Option<(T, usize)> {
        let fitting =
            self.idle.iter().enumerate().rev().filter(|(_, it)| capacities.contains(&it.1));
        let (index, capacity) = fitting.map(|(index, it)| (index, it.1)).min_by_key(|it| it.1)?;
        Some((self.remove(index)?, capacity))
    }

    /// The oldest block, if it has been idle for `age` by `now`.
    pub fn expired(&mut self, now: Instant, age: Duration) -> Option<T> {
        self.idle.front().filter(|entry| now.duration_since(entry.2) >= age)?;
        self.remove(0)
    }

    fn remove(&mut self, index: usize) -> Option<T> {
        let (block, capacity, _) = self.idle.remove(index)?;
        self.bytes -= capacity;
        Some(block)
    }
}

/// Rounds up to one of eight sizes per doubling, so that requests of varying size share blocks.
pub fn capacity_for(len: usize) -> Option<usize> {
    let step = (len.checked_next_power_of_two()? / 16).max(PAGE);
    len.max(1).checked_next_multiple_of(step)
}
