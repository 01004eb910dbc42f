//! The ranks that take part in a collective.

use std::ops::Range;

use crate::engine::Call;
use crate::{Fault, Machines, Rank};

/// Members are numbered from 0 in order of rank.
pub(super) struct Group<'a> {
    pub len: usize,
    /// This rank's number.
    pub index: usize,
    /// `None` if all ranks are members.
    ranks: Option<&'a [Rank]>,
}

impl<'a> Group<'a> {
    pub fn world(call: &Call) -> Self {
        Self { len: call.size(), index: call.rank(), ranks: None }
    }

    /// The ranks of this rank's machine.
    pub fn machine(call: &Call, machines: &'a Machines) -> Result<Self, Fault> {
        if machines.ranks() != call.size() {
            return Err(call.refuse(format!(
                "the machines hold {} ranks, but the job has {}",
                machines.ranks(),
                call.size()
            )));
        }
        let ranks = machines.members(machines.machine_of(call.rank()));
        Ok(Self {
            len: ranks.len(),
            index: ranks.partition_point(|&rank| rank < call.rank()),
            ranks: Some(ranks),
        })
    }

    /// The rank of member `index`, counting round and round.
    pub fn rank(&self, index: usize) -> Rank {
        self.ranks.map_or(index % self.len, |ranks| ranks[index % self.len])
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
