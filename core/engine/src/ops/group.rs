//! The ranks that take part in a collective.

use std::ops::Range;

use bluefog_membership::{Rank, Scope};

use crate::{Call, Fault};

/// Members are numbered from 0 in order of rank.
#[derive(Clone)]
pub struct Group {
    /// The number of members.
    pub len: usize,
    /// This rank's number.
    pub index: usize,
    /// `None` if all ranks are members.
    ranks: Option<Vec<Rank>>,
}

impl Group {
    /// `ranks` ascend, and include this one.
    pub fn of(call: &Call, ranks: Vec<Rank>) -> Self {
        let index = ranks.partition_point(|&rank| rank < call.rank());
        Self { len: ranks.len(), index, ranks: Some(ranks) }
    }

    /// The members of a collective, as far as is known now. Its next step is its first with them.
    pub(super) fn snapshot(call: &Call) -> Result<Self, Fault> {
        let mut participants = call.participants();
        participants.take_snapshot();
        let is_present = |rank: &Rank| !participants.absent().contains(&call.in_job(*rank));
        match call.scope().and_then(Scope::machines) {
            Some(machines) if machines.ranks() != call.size() => {
                let (held, size) = (machines.ranks(), call.size());
                Err(call.reject(format!("the machines hold {held} ranks, but the job has {size}")))
            }
            Some(machines) => {
                let ranks = machines.members(machines.machine_of(call.rank())).iter().copied();
                Ok(Self::of(call, ranks.filter(is_present).collect()))
            }
            _ if participants.absent().is_empty() => {
                Ok(Self { len: call.size(), index: call.rank(), ranks: None })
            }
            _ => Ok(Self::of(call, (0..call.size()).filter(is_present).collect())),
        }
    }

    /// The number of a rank, if it is a member.
    pub fn index_of(&self, rank: Rank) -> Option<usize> {
        self.ranks.as_ref().map_or(Some(rank), |ranks| ranks.binary_search(&rank).ok())
    }

    /// The rank of member `index`, counting round and round.
    pub fn rank(&self, index: usize) -> Rank {
        self.ranks.as_ref().map_or(index % self.len, |ranks| ranks[index % self.len])
    }

    /// The number and rank of each other member.
    pub fn others(&self) -> impl Iterator<Item = (usize, Rank)> {
        (0..self.len).filter(|&index| index != self.index).map(|index| (index, self.rank(index)))
    }

    /// The bytes of a tensor that member `index` serves.
    pub fn shard(&self, index: usize, len: usize) -> Range<usize> {
        shard(index, self.len, len)
    }
}

/// One of `count` parts of `len` bytes. They start on cache lines.
pub(super) fn shard(index: usize, count: usize, len: usize) -> Range<usize> {
    let step = len.div_ceil(count).next_multiple_of(64);
    len.min(index * step)..len.min((index + 1) * step)
}
