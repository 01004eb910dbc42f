//! One numbered state of a job's membership.

use serde::{Deserialize, Serialize};

/// A process's number in its job, from 0.
pub type Rank = usize;

/// Identifies a [`View`]. Each change of the members raises it by one.
pub type ViewNumber = u64;

/// Who is in the job. All ranks go through the same views in the same order, each at its own pace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    number: ViewNumber,
    size: usize,
    lost: Vec<Rank>,
}

impl View {
    /// The number of the view with which a job starts.
    pub const FIRST: ViewNumber = 0;

    /// The first view of a job of `size` ranks, in which all are members.
    pub fn first(size: usize) -> Self {
        Self { number: Self::FIRST, size, lost: Vec::new() }
    }

    /// What a newcomer has until it is admitted: it is the only member.
    pub fn alone(rank: Rank, size: usize) -> Self {
        Self { lost: (0..size).filter(|&other| other != rank).collect(), ..Self::first(size) }
    }

    /// The next view, with these ranks too. Any that the size skips over count as lost.
    pub(crate) fn with(&self, ranks: impl Iterator<Item = Rank> + Clone) -> Self {
        let size = ranks.clone().map(|rank| rank + 1).fold(self.size, usize::max);
        let free = self.lost.iter().copied().chain(self.size..size);
        let lost = free.filter(|&free| ranks.clone().all(|rank| rank != free)).collect();
        Self { number: self.number + 1, size, lost }
    }

    /// The next view, without `rank`. `None` if that rank is not a member.
    pub(crate) fn without(&self, rank: Rank) -> Option<Self> {
        let lost = self.contains(rank).then(|| [&self.lost[..], &[rank]].concat())?;
        Some(Self { number: self.number + 1, size: self.size, lost })
    }

    /// This view as the members of a subgroup see it. `ranks` are theirs in the job, ascending.
    pub fn among(&self, ranks: &[Rank]) -> Self {
        let lost = self.lost.iter().filter_map(|rank| ranks.binary_search(rank).ok()).collect();
        Self { number: self.number, size: ranks.len(), lost }
    }

    /// Compare this to learn whether the members have changed.
    pub fn number(&self) -> ViewNumber {
        self.number
    }

    /// One more than the highest rank that has ever been a member.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The members, in ascending order.
    pub fn members(&self) -> impl Iterator<Item = Rank> {
        (0..self.size).filter(|&rank| self.contains(rank))
    }

    /// The ranks below the size that are not members, in the order in which they were lost.
    pub fn lost(&self) -> &[Rank] {
        &self.lost
    }

    /// Whether `rank` is a member.
    pub fn contains(&self, rank: Rank) -> bool {
        rank < self.size && !self.lost.contains(&rank)
    }
}
