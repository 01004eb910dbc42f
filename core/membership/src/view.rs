//! One numbered state of a job's membership.

/// A process's number in its job, from 0.
pub type Rank = usize;

/// Identifies a [`View`]. Each change of the members raises it by one.
pub type ViewNumber = u64;

/// Who is in the job. All ranks go through the same views in the same order, each at its own pace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    number: ViewNumber,
    size: usize,
    lost: Vec<Rank>,
}

impl View {
    /// The number of the view with which a job starts.
    pub const FIRST: ViewNumber = 0;

    /// The first view of a job of `size` ranks, in which all are members.
    pub(crate) fn first(size: usize) -> Self {
        Self { number: Self::FIRST, size, lost: Vec::new() }
    }

    /// The next view, without `rank`. `None` if that rank is not a member.
    pub(crate) fn without(&self, rank: Rank) -> Option<Self> {
        let lost = self.contains(rank).then(|| [&self.lost[..], &[rank]].concat())?;
        Some(Self { number: self.number + 1, size: self.size, lost })
    }

    /// Compare this to learn whether the members have changed.
    pub fn number(&self) -> ViewNumber {
        self.number
    }

    /// The members, in ascending order.
    pub fn members(&self) -> impl Iterator<Item = Rank> {
        (0..self.size).filter(|&rank| self.contains(rank))
    }

    /// The ranks that are no longer members, in the order in which they were lost.
    pub fn lost(&self) -> &[Rank] {
        &self.lost
    }

    /// Whether `rank` is a member.
    pub fn contains(&self, rank: Rank) -> bool {
        rank < self.size && !self.lost.contains(&rank)
    }
}
