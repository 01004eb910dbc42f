//! The ranks that take part in a collective.

use std::ops::Range;

use crate::Rank;
use crate::engine::Call;

/// Members are numbered from 0 in order of rank.
pub(super) struct Group {
    pub len: usize,
    /// This rank's number.
    pub index: usize,
}

impl Group {
    pub fn world(call: &Call) -> Self {
        Self { len: call.size(), index: call.rank() }
    }

    /// The rank of member `index`, counting round and round.
    pub fn rank(&self, index: usize) -> Rank {
        index % self.len
    }

    /// The number and rank of each other member.
    pub fn others(&self) -> impl Iterator<Item = (usize, Rank)> {
        (0..self.len).filter(|&index| index != self.index).map(|index| (index, self.rank(index)))
    }

    /// The bytes of a tensor that member `index` serves. Shards start on cache lines.
    pub fn shard(&self, index: usize, len: usize) -> Range<usize> {
        let step = len.div_ceil(self.len).next_multiple_of(64);
        len.min(index * step)..len.min((index + 1) * step)
    }
}
