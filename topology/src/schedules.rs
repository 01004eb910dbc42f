//! The usual schedules. Every round of each is doubly stochastic.

use crate::graphs::{self, RingDirection, hop, hop_count};
use crate::limits::check_size;
use crate::{Graph, Result, Schedule};

/// Each rank takes the mean of itself and its two neighbours on a circle.
pub fn ring(size: usize) -> Result<Schedule> {
    graphs::ring(size, RingDirection::Both).map(Schedule::from)
}

/// Rank `i` takes the mean of itself and ranks `i - 1`, `i - 2`, `i - 4`, ...
///
/// For an even size the spectral gap is `2 / (1 + ceil(log2 size))`. See "Exponential Graph is
/// Provably Efficient for Decentralized Deep Training", arXiv 2110.13363.
///
/// ```
/// let gap = bluefog_topology::schedules::exponential(100_000)?.spectral_gap()?;
/// assert!((gap - 2.0 / 18.0).abs() < 1e-12);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
pub fn exponential(size: usize) -> Result<Schedule> {
    graphs::exponential(size, 2).map(Schedule::from)
}

/// The edges of [`exponential`], one a round: rank `i` takes the mean of itself and `i - 2^t`.
///
/// The period is `ceil(log2 size)`. It gives the exact mean only if `size` is a power of two.
pub fn one_peer_exponential(size: usize) -> Result<Schedule> {
    check_size(size)?;
    let rounds = (0..hop_count(size)).map(|t| Graph::uniform_shifts(size, [hop(size, t)]));
    Schedule::new(rounds.collect::<Result<_>>()?)
}
