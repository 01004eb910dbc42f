//! Schedules that draw one peer for each rank in each round, and never repeat.

use std::f64::consts::PI;

use crate::draws::{Draws, Shuffle};
use crate::eigenvalues::angle;
use crate::error::check_rank;
use crate::members::Members;
use crate::{Edge, Result, Watch, Weights};

/// How a random schedule draws a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RandomFamily {
    /// See [`random_matching`](crate::schedules::random_matching).
    Matching = 0,
    /// See [`od_equi_dyn`](crate::schedules::od_equi_dyn).
    OdEquiDyn = 1,
    /// See [`ou_equi_dyn`](crate::schedules::ou_equi_dyn).
    OuEquiDyn = 2,
}

/// All that defines a random schedule.
#[derive(Clone, Debug, PartialEq)]
pub struct Random {
    pub(crate) family: RandomFamily,
    pub(crate) seed: u64,
    pub(crate) members: Members,
}

impl Random {
    /// How the rounds are drawn.
    pub fn family(&self) -> RandomFamily {
        self.family
    }

    /// What they are drawn from.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The ascending ranks that they leave out.
    pub fn lost(&self) -> &[usize] {
        self.members.lost()
    }

    pub(crate) fn weights(&self, rank: usize, t: u64) -> Result<Weights> {
        check_rank(rank, self.members.size())?;
        let round = self.draw(t);
        let peers = self.members.place(rank).and_then(|place| round.peers(place));
        let side = |place| vec![(self.members.rank(place), self.peer_weight())];
        Ok(match peers {
            Some((source, destination)) => Weights {
                self_weight: 1.0 - self.peer_weight(),
                sources: side(source),
                destinations: side(destination),
            },
            None => Weights { self_weight: 1.0, sources: vec![], destinations: vec![] },
        })
    }

    pub(crate) fn visit_edges(
        &self,
        t: u64,
        mut visit: impl FnMut(Edge) -> Result<()>,
    ) -> Result<()> {
        let (round, weight) = (self.draw(t), self.peer_weight());
        (0..self.members.size()).try_for_each(|rank| {
            match self.members.place(rank).and_then(|place| round.peers(place)) {
                Some((source, _)) => {
                    visit((rank, rank, 1.0 - weight))?;
                    visit((self.members.rank(source), rank, weight))
                }
                None => visit((rank, rank, 1.0)),
            }
        })
    }

    /// The most that a round leaves, in expectation, of the squared distance from the mean. This is
    /// the largest eigenvalue of `E[WᵀW] - J`.
    pub(crate) fn shrink_factor(&self, watch: &mut Watch) -> Result<f64> {
        let size = self.members.size();
        let (n, weight) = (size as f64, self.peer_weight());
        let mixing = 2.0 * weight * (1.0 - weight);
        Ok(match self.family {
            _ if size == 1 => 0.0,
            _ if !self.lost().is_empty() => 1.0,
            RandomFamily::Matching if size % 2 == 1 => 0.5,
            RandomFamily::Matching => (n - 2.0) / (2.0 * (n - 1.0)),
            RandomFamily::OdEquiDyn => 1.0 - mixing * n / (n - 1.0),
            // A matching's Laplacian has L² = 2L, so WᵀW = I - mixing * L.
            RandomFamily::OuEquiDyn => 1.0 - mixing * mean_connectivity(size, watch)?,
        })
    }

    fn peer_weight(&self) -> f64 {
        let count = self.members.count() as f64;
        match self.family {
            RandomFamily::Matching => 0.5,
            RandomFamily::OdEquiDyn | RandomFamily::OuEquiDyn => (count - 1.0) / (2.0 * count),
        }
    }

    fn draw(&self, t: u64) -> Round {
        let count = self.members.count();
        let mut draws = Draws::new(self.seed, t);
        let pattern = match self.family {
            _ if count < 2 => Pattern::Idle,
            RandomFamily::Matching => Pattern::Shuffled(Shuffle::new(count, &mut draws)),
            RandomFamily::OdEquiDyn => Pattern::Shift(draws.shift(count)),
            RandomFamily::OuEquiDyn => {
                Pattern::greedy(count, draws.shift(count), draws.below(count))
            }
        };
        Round { count, pattern }
    }
}

struct Round {
    count: usize,
    pattern: Pattern,
}

enum Pattern {
    Idle,
    /// Consecutive entries of the shuffled places pair up.
    Shuffled(Shuffle),
    /// Every place sends this far on.
    Shift(usize),
    /// From `start` on, each run of `distance` places pairs with the next run.
    Runs {
        distance: usize,
        start: usize,
    },
}

impl Pattern {
    /// What comes of pairing each `i` from `start` on with `i + shift`, if both are still free.
    fn greedy(count: usize, shift: usize, start: usize) -> Self {
        if 2 * shift <= count {
            Self::Runs { distance: shift, start }
        } else {
            // The first run then pairs with the one before it.
            Self::Runs { distance: count - shift, start: (start + shift) % count }
        }
    }
}

impl Round {
    /// The source and the destination of a place, unless it idles.
    fn peers(&self, place: usize) -> Option<(usize, usize)> {
        let count = self.count;
        let partner = match self.pattern {
            Pattern::Idle => None,
            Pattern::Shift(shift) => {
                return Some(((place + count - shift) % count, (place + shift) % count));
            }
            Pattern::Shuffled(ref shuffle) => {
                let other = shuffle.apply(place) ^ 1;
                (other < count).then(|| shuffle.undo(other))
            }
            Pattern::Runs { distance, start } => {
                let offset = (place + count - start) % count;
                let leads = (offset / distance).is_multiple_of(2);
                let other = if leads { offset + distance } else { offset - distance };
                (other < count).then_some((other + start) % count)
            }
        };
        partner.map(|partner| (partner, partner))
    }
}

/// The second eigenvalue of the mean Laplacian of OU-EquiDyn's matchings.
///
/// That Laplacian is circulant, so its eigenvalues come from the Fourier coefficients of the number
/// of pairs that each shift makes, and the largest coefficient gives the second eigenvalue.
fn mean_connectivity(size: usize, watch: &mut Watch) -> Result<f64> {
    let pairs = |shift: usize| match shift.min(size - shift) {
        0 => 0.0,
        run => (size / (2 * run) * run + (size % (2 * run)).saturating_sub(run)) as f64,
    };
    let mut sum = |term: &dyn Fn(usize) -> f64| {
        (0..size).map(|shift| watch.spend(1).map(|()| term(shift))).sum::<Result<f64>>()
    };
    let total = sum(&pairs)?;
    let variation = sum(&|shift| (pairs(shift + 1) - pairs(shift)).abs())?;
    let mut largest = f64::NEG_INFINITY;
    for frequency in 1..=size / 2 {
        // Summing by parts bounds this coefficient and all later ones.
        if variation / (2.0 * (PI * frequency as f64 / size as f64).sin()) < largest {
            break;
        }
        largest = largest.max(sum(&|shift| pairs(shift) * angle(frequency, shift, size).cos())?);
    }
    Ok(2.0 * (total - largest) / (size as f64 * (size - 1) as f64))
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;
    use crate::{Graph, Schedule, schedules};

    fn paired_one_by_one(count: usize, shift: usize, start: usize) -> Vec<Option<usize>> {
        let mut partners = vec![None; count];
        for place in (start..start + count).map(|place| place % count) {
            let other = (place + shift) % count;
            if partners[place].is_none() && partners[other].is_none() {
                (partners[place], partners[other]) = (Some(other), Some(place));
            }
        }
        partners
    }

    fn all_draws(count: usize) -> impl Iterator<Item = (usize, usize)> {
        (1..count).flat_map(move |shift| (0..count).map(move |start| (shift, start)))
    }

    #[test]
    fn runs_are_the_greedy_pairs() {
        for count in 2..40 {
            for (shift, start) in all_draws(count) {
                let round = Round { count, pattern: Pattern::greedy(count, shift, start) };
                let partners: Vec<_> = (0..count).map(|at| Some(round.peers(at)?.0)).collect();
                assert_eq!(partners, paired_one_by_one(count, shift, start));
            }
        }
    }

    #[test]
    fn ou_equi_dyns_gap_is_that_of_the_mean_over_all_draws() -> Result<()> {
        for count in (2..20).chain([101, 128]) {
            let weight = (count - 1) as f64 / (2 * count) as f64;
            let moved = 2.0 * weight * (1.0 - weight) / (count * (count - 1)) as f64;
            let mut mean = Array2::<f64>::eye(count);
            for (shift, start) in all_draws(count) {
                for (at, partner) in paired_one_by_one(count, shift, start).into_iter().enumerate()
                {
                    mean[(at, at)] -= moved;
                    mean[(at, partner.unwrap_or(at))] += moved;
                }
            }
            let mean = Graph::from_edges(count, mean.indexed_iter().map(|((i, j), &w)| (j, i, w)))?;
            let expected = 1.0 - (1.0 - Schedule::from(mean).spectral_gap()?).sqrt();
            let gap = schedules::ou_equi_dyn(count, 0)?.spectral_gap()?;
            assert!((gap - expected).abs() < 1e-10, "{count} ranks: {gap} is not {expected}");
        }
        Ok(())
    }
}
