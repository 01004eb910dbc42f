//! The graph of each round.

use ndarray::Array2;

use crate::{Error, Graph, Result, Weights, spectrum};

/// Graphs on the same ranks, played in turn and over again. A static graph has period 1.
///
/// ```
/// use bluefog_topology::graphs::{RingDirection, ring};
/// use bluefog_topology::Schedule;
///
/// let turns = vec![ring(4, RingDirection::Left)?, ring(4, RingDirection::Right)?];
/// let schedule = Schedule::new(turns)?;
/// assert_eq!(schedule.weights(0, 0)?.destinations, [(3, 0.5)]);
/// assert_eq!(schedule.weights(0, 1)?.destinations, [(1, 0.5)]);
/// assert_eq!(schedule.round(2), schedule.round(0));
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    /// Never empty, and all of one size.
    rounds: Vec<Graph>,
}

impl Schedule {
    /// The schedule that cycles through `rounds`.
    pub fn new(rounds: Vec<Graph>) -> Result<Self> {
        let expected = rounds.first().ok_or(Error::NoRounds)?.size();
        match rounds.iter().position(|graph| graph.size() != expected) {
            Some(round) => Err(Error::RoundSize { round, size: rounds[round].size(), expected }),
            None => Ok(Self { rounds }),
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.rounds[0].size()
    }

    /// The number of rounds after which the schedule repeats.
    pub fn period(&self) -> usize {
        self.rounds.len()
    }

    /// The graph of round `t`, counted from 0.
    pub fn round(&self, t: u64) -> Graph {
        self.rounds[(t % self.rounds.len() as u64) as usize].clone()
    }

    /// One rank's part in round `t`, at a cost that follows its degree.
    pub fn weights(&self, rank: usize, t: u64) -> Result<Weights> {
        self.round(t).weights(rank)
    }

    /// The dense mixing matrix of round `t`, in which the row is the receiver.
    pub fn matrix(&self, t: u64) -> Result<Array2<f64>> {
        self.round(t).matrix()
    }

    /// `1 - ||P - J||₂`, where `P` is one period's product and `J` takes the exact mean.
    ///
    /// With doubly stochastic weights, a period removes at least this share of the distance from
    /// the mean. With others the gap can be negative. If every round is circulant the time follows
    /// the number of edges; otherwise it is cubic in the size, which
    /// [`MAX_SVD_SIZE`](crate::limits::MAX_SVD_SIZE) bounds.
    pub fn spectral_gap(&self) -> Result<f64> {
        Ok(1.0 - spectrum::distance_from_mean(self.size(), &self.rounds)?)
    }
}

impl From<Graph> for Schedule {
    fn from(graph: Graph) -> Self {
        Self { rounds: vec![graph] }
    }
}
