//! What one rank knows of the members, and the only place where that changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Rank, View, ViewNumber};

/// One rank's record of the job's views, and of the members that are draining.
pub struct Membership {
    rank: Rank,
    /// Whether the job goes on after a loss. All ranks choose the same, before their first call.
    pub survives: bool,
    /// The views since the last admission, in order of number. It is never empty.
    views: Vec<Arc<View>>,
    epoch: u64,
    /// By epoch and rank: whether all of that rank's calls had ended when it began to drain.
    draining: BTreeMap<(u64, Rank), bool>,
}

impl Membership {
    /// For `rank`, which starts in `view`.
    pub fn new(rank: Rank, view: View) -> Self {
        let views = vec![Arc::new(view)];
        Self { rank, survives: false, views, epoch: 0, draining: BTreeMap::new() }
    }

    /// The latest view.
    pub fn view(&self) -> &Arc<View> {
        &self.views[self.views.len() - 1]
    }

    /// The view with this number, unless this rank has yet to reach it, or an admission has followed.
    pub fn view_numbered(&self, number: ViewNumber) -> Option<&Arc<View>> {
        self.views.get(usize::try_from(number.checked_sub(self.views[0].number())?).ok()?)
    }

    /// Removes a rank that has died, and gives the new view. All ranks must be told of the same
    /// losses in the same order. `None`, and no change, if `rank` is this rank or not a member.
    pub fn remove(&mut self, rank: Rank) -> Option<Arc<View>> {
        let next = Arc::new(self.view().without(rank).filter(|_| rank != self.rank)?);
        self.views.push(next.clone());
        Some(next)
    }

    /// Moves to a view with more members.
    pub fn admit(&mut self, view: Arc<View>) {
        self.views = vec![view];
    }

    /// Moves on to a later epoch, which ends the draining of all earlier ones.
    pub fn begin_epoch(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.draining.retain(|&(of, _), _| of >= epoch);
    }

    /// Notes that `rank` drains in `epoch`, which this rank may not have reached yet. `is_idle`
    /// says that it has no call in flight.
    pub fn add_draining(&mut self, epoch: u64, rank: Rank, is_idle: bool) {
        if epoch >= self.epoch {
            self.draining.insert((epoch, rank), is_idle);
        }
    }

    /// The other ranks that drain in this epoch, each with whether it was idle.
    pub fn draining(&self) -> impl Iterator<Item = (Rank, bool)> {
        let range = (self.epoch, 0)..=(self.epoch, Rank::MAX);
        self.draining.range(range).map(|(&(_, rank), &is_idle)| (rank, is_idle))
    }

    /// Whether `rank` takes no part in new calls, because it is lost or draining.
    pub fn is_absent(&self, rank: Rank) -> bool {
        self.view().lost().contains(&rank) || self.draining.contains_key(&(self.epoch, rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_loss_makes_the_next_view_and_earlier_ones_stay() {
        let mut membership = Membership::new(0, View::first(5));
        membership.remove(3).unwrap();
        let view = membership.remove(1).unwrap();
        assert_eq!((view.number(), view.lost()), (2, &[3, 1][..]));
        assert_eq!(Vec::from_iter(view.members()), [0, 2, 4]);
        assert_eq!(membership.view_numbered(1).unwrap().lost(), [3]);
        assert_eq!(membership.view_numbered(3), None);
    }

    #[test]
    fn a_repeated_loss_a_stranger_and_the_rank_itself_change_nothing() {
        let mut membership = Membership::new(0, View::first(3));
        membership.remove(2).unwrap();
        assert_eq!([2, 3, 0].map(|rank| membership.remove(rank)), [None, None, None]);
        assert_eq!(membership.view().number(), 1);
    }

    #[test]
    fn a_rank_drains_only_in_its_epoch_and_stays_a_member() {
        let mut membership = Membership::new(0, View::first(3));
        membership.add_draining(0, 1, true);
        membership.add_draining(1, 2, false);
        assert_eq!([1, 2].map(|rank| membership.is_absent(rank)), [true, false]);
        membership.begin_epoch(1);
        membership.add_draining(0, 1, true);
        assert_eq!(Vec::from_iter(membership.draining()), [(2, false)]);
        assert_eq!(membership.view().number(), View::FIRST);
    }
}
