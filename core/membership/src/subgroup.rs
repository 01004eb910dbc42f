//! Some of a job's ranks, which make calls among themselves.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Rank;

/// Its members have ranks of their own, from 0, in the order of their ranks in the job.
#[derive(Debug)]
pub struct Subgroup {
    ranks: Vec<Rank>,
    id: u64,
}

impl Subgroup {
    /// `number` tells apart the subgroups that have the same ranks.
    pub fn new(mut ranks: Vec<Rank>, number: u64) -> Self {
        ranks.sort_unstable();
        ranks.dedup();
        let add = |id, rank: &Rank| xxh3_64_with_seed(&(*rank as u64).to_le_bytes(), id);
        Self { id: ranks.iter().fold(number, add), ranks }
    }

    /// The members' ranks in the job, ascending.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// All members get the same, without a message.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The rank here of a rank in the job, if that is a member.
    pub fn rank_of(&self, rank: Rank) -> Option<Rank> {
        self.ranks.binary_search(&rank).ok()
    }
}
