//! What holds of every round of a schedule. Each answer takes time in proportion to the edges at
//! most, and to the degree for a circulant graph.

use std::convert::Infallible;

use num_integer::gcd;
use petgraph::Direction::{self, Incoming, Outgoing};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;
use xxhash_rust::xxh3::Xxh3Default;

use crate::{Graph, RandomFamily, Rounds, Schedule};

/// How far weights may be from symmetric, or their sums from 1. It admits a matrix of `f32`.
const TOLERANCE: f64 = 1e-6;

impl Schedule {
    /// The most ranks that any rank sends to, or receives from, in one round.
    pub fn degree(&self) -> usize {
        match self.rounds() {
            Rounds::Periodic(graphs) => graphs.iter().map(Graph::degree).fold(0, usize::max),
            Rounds::Random(random) => usize::from(random.members.count() > 1),
        }
    }

    /// Whether all rounds are the same. Two ranks leave a random schedule no choice.
    pub fn is_static(&self) -> bool {
        match self.rounds() {
            Rounds::Periodic(graphs) => graphs[1..].iter().all(|graph| *graph == graphs[0]),
            Rounds::Random(random) => random.members.count() <= 2,
        }
    }

    /// Whether each round's matrix is its own transpose, within 1e-6.
    pub fn is_symmetric(&self) -> bool {
        match self.rounds() {
            Rounds::Periodic(graphs) => graphs.iter().all(Graph::is_symmetric),
            Rounds::Random(random) => random.family != RandomFamily::OdEquiDyn || self.is_static(),
        }
    }

    /// Whether each receiver's weights sum to 1 within 1e-6, so that agreement lasts. Weights may be
    /// negative.
    pub fn is_row_stochastic(&self) -> bool {
        self.listed().iter().all(|graph| graph.sums_to_one(Incoming))
    }

    /// Whether each sender's weights sum to 1 within 1e-6, so that the mean is kept. Weights may be
    /// negative.
    pub fn is_column_stochastic(&self) -> bool {
        self.listed().iter().all(|graph| graph.sums_to_one(Outgoing))
    }

    /// Whether rows and columns sum to 1, and no weight is negative by more than rounding.
    pub fn is_doubly_stochastic(&self) -> bool {
        let mut edges = self.listed().iter().flat_map(Graph::stored_edges);
        edges.all(|(_, _, weight)| weight >= -1e-12)
            && self.is_row_stochastic()
            && self.is_column_stochastic()
    }

    /// Whether each rank reaches every other over the rounds' edges of non-zero weight.
    pub fn is_connected(&self) -> bool {
        match self.rounds() {
            Rounds::Periodic(graphs) => parts(graphs) == 1,
            Rounds::Random(random) => random.lost().is_empty() || self.size() == 1,
        }
    }

    /// A hash that equal schedules share on every platform, and different ones do not.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        let mut write = |word: u64| hasher.update(&word.to_le_bytes());
        write(self.size() as u64);
        write(self.period().unwrap_or(0) as u64);
        if let Rounds::Random(random) = self.rounds() {
            write(random.family as u64);
            write(random.seed);
            random.lost().iter().for_each(|&rank| write(rank as u64));
        }
        for graph in self.listed() {
            for (sender, receiver, weight) in graph.stored_edges() {
                // Adding 0 turns -0 into the 0 that it equals.
                let words = [sender as u64, receiver as u64, (weight + 0.0).to_bits()];
                words.into_iter().for_each(&mut write);
            }
            // No rank has this number, so it ends the round.
            write(u64::MAX);
        }
        hasher.digest128()
    }

    /// Nothing for a random schedule, all of whose rounds are doubly stochastic.
    fn listed(&self) -> &[Graph] {
        match self.rounds() {
            Rounds::Periodic(graphs) => graphs,
            Rounds::Random(_) => &[],
        }
    }
}

impl Graph {
    /// The ranks that stand for all: in a circulant graph, every rank is like rank 0.
    fn typical_ranks(&self) -> std::ops::Range<usize> {
        0..if self.shifts().is_some() { 1 } else { self.size() }
    }

    fn degree(&self) -> usize {
        let sides = self.typical_ranks().flat_map(|rank| [(rank, Incoming), (rank, Outgoing)]);
        sides.map(|(rank, side)| self.adjacent(rank, side).len() - 1).fold(0, usize::max)
    }

    fn is_symmetric(&self) -> bool {
        self.typical_ranks().all(|rank| {
            let mut differences = self.adjacent(rank, Incoming);
            let outgoing = self.adjacent(rank, Outgoing).into_iter();
            differences.extend(outgoing.map(|(end, weight)| (end, -weight)));
            differences.sort_by_key(|&(end, _)| end);
            differences.chunk_by(|a, b| a.0 == b.0).all(|pair| total(pair).abs() <= TOLERANCE)
        })
    }

    pub(crate) fn sums_to_one(&self, side: Direction) -> bool {
        self.typical_ranks()
            .all(|rank| (total(&self.adjacent(rank, side)) - 1.0).abs() <= TOLERANCE)
    }
}

fn total(ends: &[(usize, f64)]) -> f64 {
    ends.iter().map(|&(_, weight)| weight).sum()
}

/// The number of strongly connected components that the edges of non-zero weight leave.
pub(crate) fn parts(graphs: &[Graph]) -> usize {
    let size = graphs[0].size();
    if let Some(shifts) = graphs.iter().map(Graph::shifts).collect::<Option<Vec<_>>>() {
        let used = shifts.into_iter().flatten().filter(|&&(_, weight)| weight != 0.0);
        return used.fold(size, |parts, &(shift, _)| gcd(parts, shift));
    }
    let mut union = DiGraph::<(), ()>::from_edges([(size as u32 - 1, size as u32 - 1)]);
    for graph in graphs {
        let Ok(()) = graph.visit_edges::<Infallible>(|(from, to, weight)| {
            if weight != 0.0 && from != to {
                union.add_edge((from as u32).into(), (to as u32).into(), ());
            }
            Ok(())
        });
    }
    kosaraju_scc(&union).len()
}
