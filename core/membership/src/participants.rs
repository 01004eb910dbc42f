//! Which ranks take part in one collective call.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Machines, Rank, Subgroup, View, ViewNumber};

/// Which ranks a collective is for.
#[derive(Clone)]
pub enum Scope {
    /// The members that are not draining.
    Working,
    /// The same, within this rank's machine.
    Machine(Arc<Machines>),
    /// All members, draining or not.
    Members,
    /// Another scope, within a subgroup. Its machines number the ranks as the subgroup does.
    Within(Arc<Subgroup>, Box<Scope>),
}

impl Scope {
    /// Whether `peer`, unless it is absent, takes part in the same call as `rank`.
    pub fn includes(&self, rank: Rank, peer: Rank) -> bool {
        match self {
            Self::Machine(machines) if rank.max(peer) < machines.ranks() => {
                machines.machine_of(rank) == machines.machine_of(peer)
            }
            Self::Within(group, scope) => (group.rank_of(rank).zip(group.rank_of(peer)))
                .is_some_and(|(rank, peer)| scope.includes(rank, peer)),
            _ => true,
        }
    }

    /// The machines, if the collective is for one of them.
    pub fn machines(&self) -> Option<&Machines> {
        match self {
            Self::Machine(machines) => Some(machines),
            Self::Within(_, scope) => scope.machines(),
            _ => None,
        }
    }

    /// Whether the call of `rank` does without `peer` once that is draining.
    pub fn leaves_out_draining(&self, rank: Rank, peer: Rank) -> bool {
        !matches!(self, Self::Members) && self.includes(rank, peer)
    }
}

/// Identifies a state of [`Participants`] in one word, for message headers. The default means
/// that nobody is absent. The upper half only grows, and the lower is a hash of the absent ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Snapshot(u64);

impl Snapshot {
    /// Whether a rank that holds `other` may yet come to hold this one.
    pub fn may_follow(self, other: Self) -> bool {
        self.0 >> 32 > other.0 >> 32
    }
}

/// The ranks that one collective does without. All who take part come to hear of the same ones.
#[derive(Default)]
pub struct Participants {
    absent: BTreeSet<Rank>,
    /// A new view restarts the call even if the lost rank was draining already, since it also
    /// ends the GPUs' communicator.
    view: ViewNumber,
    snapshot: Snapshot,
}

impl Participants {
    /// Leaves out the ranks that `view` has lost.
    pub fn follow(&mut self, view: &View) {
        self.absent.extend(view.lost());
        self.view = view.number();
    }

    /// Leaves out a rank that began to drain before it had made this call.
    pub fn leave_out(&mut self, rank: Rank) {
        self.absent.insert(rank);
    }

    /// The ranks that are left out.
    pub fn absent(&self) -> &BTreeSet<Rank> {
        &self.absent
    }

    fn latest(&self) -> Snapshot {
        let add = |digest, rank: &Rank| xxh3_64_with_seed(&rank.to_le_bytes(), digest);
        let digest = self.absent.iter().fold(0, add);
        Snapshot((self.absent.len() as u64 + self.view) << 32 | digest >> 32)
    }

    /// Fixes the participants of the call's next attempt as those that are known now.
    pub fn take_snapshot(&mut self) {
        self.snapshot = self.latest();
    }

    /// The snapshot of the current attempt.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot
    }

    /// Whether the participants have changed since the snapshot.
    pub fn is_stale(&self) -> bool {
        !self.absent.is_empty() && self.latest() != self.snapshot
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Membership;

    #[test]
    fn ranks_that_hear_the_same_in_any_order_take_the_same_snapshot() {
        let view = Membership::new(0, View::first(4)).remove(3).unwrap();
        let [mut a, mut b] = <[Participants; 2]>::default();
        a.follow(&view);
        a.take_snapshot();
        b.leave_out(2);
        b.follow(&view);
        b.take_snapshot();
        assert!(b.snapshot().may_follow(a.snapshot()) && !a.snapshot().may_follow(b.snapshot()));
        a.leave_out(2);
        assert!(a.is_stale());
        a.take_snapshot();
        assert_eq!((a.snapshot(), a.is_stale()), (b.snapshot(), false));
    }

    #[test]
    fn the_loss_of_a_draining_rank_is_a_change() {
        let mut participants = Participants::default();
        participants.leave_out(1);
        participants.take_snapshot();
        participants.follow(&Membership::new(0, View::first(2)).remove(1).unwrap());
        assert!(participants.is_stale());
    }
}
