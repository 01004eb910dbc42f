//! Which ranks take no part: those that have been lost, and those that wait in `join`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::wire::View;
use crate::{Machines, Rank};

/// What one rank has heard.
#[derive(Default)]
pub(crate) struct Roster {
    /// In the order of their announcements, which is the same on all ranks.
    pub lost: Vec<Rank>,
    /// By epoch and rank: whether that rank was idle when it joined.
    joined: BTreeMap<(u64, Rank), bool>,
    epoch: u64,
    /// Once this rank has joined and its calls have ended: how many it has made, and how many
    /// ranks had joined before it.
    pub standing: Option<[u64; 2]>,
}

impl Roster {
    pub(super) fn begin_epoch(&mut self, epoch: u64) {
        (self.epoch, self.standing) = (epoch, None);
        self.joined.retain(|&(of, _), _| of >= epoch);
    }

    pub(super) fn add_joined(&mut self, epoch: u64, rank: Rank, is_idle: bool) {
        if epoch >= self.epoch {
            self.joined.insert((epoch, rank), is_idle);
        }
    }

    /// The ranks that have joined in this epoch, each with whether it was idle.
    pub fn joined(&self) -> impl Iterator<Item = (Rank, bool)> {
        let range = (self.epoch, 0)..=(self.epoch, Rank::MAX);
        self.joined.range(range).map(|(&(_, rank), &is_idle)| (rank, is_idle))
    }

    pub fn is_absent(&self, rank: Rank) -> bool {
        self.lost.contains(&rank) || self.joined.contains_key(&(self.epoch, rank))
    }
}

/// Which ranks a collective is for.
#[derive(Clone)]
pub(crate) enum Among {
    /// All, but for those that are absent.
    Working,
    /// The same within this rank's machine.
    Machine(Arc<Machines>),
    /// All that live, joined or not.
    Living,
}

impl Among {
    /// Whether `peer` belongs with `rank`, when it is not absent.
    pub fn includes(&self, rank: Rank, peer: Rank) -> bool {
        match self {
            Self::Machine(machines) if rank.max(peer) < machines.ranks() => {
                machines.machine_of(rank) == machines.machine_of(peer)
            }
            _ => true,
        }
    }
}

/// The absences that concern one collective. All its members come to hear of the same ones.
#[derive(Default)]
pub(crate) struct Party {
    pub absent: BTreeSet<Rank>,
    /// A loss is news even of a rank that had joined, since it ends the NCCL communicator.
    losses: usize,
    /// The view under which the operation is working.
    pub(super) convened: View,
}

impl Party {
    pub(super) fn add_lost(&mut self, rank: Rank) {
        self.absent.insert(rank);
        self.losses += 1;
    }

    pub fn view(&self) -> View {
        View::new(self.absent.len() + self.losses, self.absent.iter().copied())
    }

    /// Whether it has heard of an absence since it last convened.
    pub fn is_stale(&self) -> bool {
        !self.absent.is_empty() && self.view() != self.convened
    }

    pub fn convene(&mut self) {
        self.convened = self.view();
    }
}
