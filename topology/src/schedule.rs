//! The graph of each round.

use ndarray::Array2;

use crate::error::check_edges;
use crate::members::Members;
use crate::{Edge, Error, Graph, Random, RandomFamily, Result, Weights};

/// The graph of each round: a list that is played over and over, or a fresh draw each time.
///
/// A static graph has period 1. Periodic schedules are equal when their lists are, and random ones
/// when they have the same family, seed and ranks.
///
/// ```
/// use bluefog_topology::graphs::{RingDirection, ring};
/// use bluefog_topology::Schedule;
///
/// let turns = vec![ring(4, RingDirection::Left)?, ring(4, RingDirection::Right)?];
/// let schedule = Schedule::new(turns)?;
/// assert_eq!(schedule.weights(0, 0)?.destinations, [(3, 0.5)]);
/// assert_eq!(schedule.weights(0, 1)?.destinations, [(1, 0.5)]);
/// assert_eq!(schedule.round(2)?, schedule.round(0)?);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Rounds);

/// What a [`Schedule`] is made of.
#[derive(Clone, Debug, PartialEq)]
pub enum Rounds {
    /// One period: never empty, and all of one size.
    Periodic(Vec<Graph>),
    /// A draw for each round.
    Random(Random),
}

impl Schedule {
    /// The schedule that cycles through `rounds`.
    pub fn new(rounds: Vec<Graph>) -> Result<Self> {
        let expected = rounds.first().ok_or(Error::NoRounds)?.size();
        match rounds.iter().position(|graph| graph.size() != expected) {
            Some(round) => Err(Error::RoundSize { round, size: rounds[round].size(), expected }),
            None => Ok(Self(Rounds::Periodic(rounds))),
        }
    }

    /// The schedule that draws round `t` from `seed` and `t`, on all ranks but the `lost`.
    pub fn random(family: RandomFamily, size: usize, seed: u64, lost: &[usize]) -> Result<Self> {
        Ok(Self(Rounds::Random(Random { family, seed, members: Members::new(size, lost)? })))
    }

    /// What defines the schedule.
    pub fn rounds(&self) -> &Rounds {
        &self.0
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        match &self.0 {
            Rounds::Periodic(graphs) => graphs[0].size(),
            Rounds::Random(random) => random.members.size(),
        }
    }

    /// The number of rounds after which the schedule repeats, or None if it is random.
    pub fn period(&self) -> Option<usize> {
        match &self.0 {
            Rounds::Periodic(graphs) => Some(graphs.len()),
            Rounds::Random(_) => None,
        }
    }

    /// The graph of round `t`, counted from 0. A random one is listed for all ranks.
    pub fn round(&self, t: u64) -> Result<Graph> {
        match &self.0 {
            Rounds::Periodic(graphs) => Ok(in_turn(graphs, t).clone()),
            Rounds::Random(random) => {
                check_edges(self.size(), 2 * self.size())?;
                let mut edges = Vec::new();
                random.visit_edges(t, |edge| {
                    edges.push(edge);
                    Ok(())
                })?;
                Graph::from_edges(self.size(), edges)
            }
        }
    }

    /// One rank's part in round `t`, at a cost that follows its degree.
    pub fn weights(&self, rank: usize, t: u64) -> Result<Weights> {
        match &self.0 {
            Rounds::Periodic(graphs) => in_turn(graphs, t).weights(rank),
            Rounds::Random(random) => random.weights(rank, t),
        }
    }

    /// The dense mixing matrix of round `t`, in which the row is the receiver.
    pub fn matrix(&self, t: u64) -> Result<Array2<f64>> {
        self.round(t)?.matrix()
    }

    /// Calls `visit` on each edge of round `t` until it fails, without listing them.
    pub(crate) fn visit_edges(&self, t: u64, visit: impl FnMut(Edge) -> Result<()>) -> Result<()> {
        match &self.0 {
            Rounds::Periodic(graphs) => in_turn(graphs, t).visit_edges(visit),
            Rounds::Random(random) => random.visit_edges(t, visit),
        }
    }
}

fn in_turn(graphs: &[Graph], t: u64) -> &Graph {
    &graphs[(t % graphs.len() as u64) as usize]
}

impl From<Graph> for Schedule {
    fn from(graph: Graph) -> Self {
        Self(Rounds::Periodic(vec![graph]))
    }
}
