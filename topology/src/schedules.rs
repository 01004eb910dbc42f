//! The usual schedules. Every round of each is doubly stochastic.
//!
//! Any of [`graphs`] is a static schedule too, through `Schedule::from`.

use crate::base_k::BaseK;
use crate::dynamic::{hop, hop_count};
use crate::error::{check_edges, check_positive, check_sides, check_size};
use crate::graphs::{self, RingDirection, dimensions};
use crate::members::Members;
use crate::plan::{Cuboid, Plan};
use crate::{Graph, RandomFamily, Result, Schedule};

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

/// The Base-(k+1) graph: symmetric rounds of at most `k` peers that give any number of ranks the
/// exact mean, in a period of at most `2 log(size) / log(k + 1) + 2`.
///
/// See "Beyond Exponential Graph: Communication-Efficient Topologies for Decentralized Learning via
/// Finite-time Convergence", arXiv 2305.11420.
///
/// ```
/// let schedule = bluefog_topology::schedules::base_k(6, 1)?;
/// assert_eq!((schedule.degree(), schedule.period()), (1, Some(4)));
/// assert!(schedule.spectral_gap()? > 1.0 - 1e-12);
/// # Ok::<(), bluefog_topology::Error>(())
/// ```
pub fn base_k(size: usize, k: usize) -> Result<Schedule> {
    let members = Members::new(size, &[])?;
    check_positive("k", k)?;
    check_edges(size, size)?;
    BaseK::new(size, k).schedule(&members)
}

/// In round `t`, rank `i` takes the mean of itself and `i XOR 2^t`. The size must be a power of two.
pub fn one_peer_hypercube(size: usize) -> Result<Schedule> {
    hyper_cuboid(&vec![2; dimensions(size)?])
}

/// Ranks are written in mixed radix, least digit first, and in round `t` those that differ only in
/// digit `t` take their mean. One period gives the exact mean.
///
/// See "On Graphs with Finite-Time Consensus and Their Use in Gradient Tracking", arXiv 2311.01317.
pub fn hyper_cuboid(radices: &[usize]) -> Result<Schedule> {
    Cuboid { radices: radices.to_vec() }.schedule(&Members::new(check_sides(radices)?, &[])?)
}

/// The [`hyper_cuboid`] of least degree: its radices are the ascending prime factors of `size`.
pub fn prime_hyper_cuboid(size: usize) -> Result<Schedule> {
    check_size(size)?;
    let (mut factors, mut rest) = (Vec::new(), size);
    for factor in 2..=size.isqrt() {
        while rest.is_multiple_of(factor) {
            factors.push(factor);
            rest /= factor;
        }
    }
    factors.extend((rest > 1).then_some(rest));
    hyper_cuboid(&factors)
}

/// Each round pairs the ranks at random, and each pair takes its mean. An odd rank out idles.
pub fn random_matching(size: usize, seed: u64) -> Result<Schedule> {
    Schedule::random(RandomFamily::Matching, size, seed, &[])
}

/// Each round draws a shift `u`, and rank `i` gives `i - u` the weight `(size - 1) / (2 size)`.
///
/// This is OD-EquiDyn of "Communication-Efficient Topologies for Decentralized Learning with O(1)
/// Consensus Rate", arXiv 2210.07881, with all shifts in the pool and `eta` = 1/2.
pub fn od_equi_dyn(size: usize, seed: u64) -> Result<Schedule> {
    Schedule::random(RandomFamily::OdEquiDyn, size, seed, &[])
}

/// The symmetric form of [`od_equi_dyn`]: from a random start, each rank `i` pairs with `i + u` if
/// both are still free. The others idle.
pub fn ou_equi_dyn(size: usize, seed: u64) -> Result<Schedule> {
    Schedule::random(RandomFamily::OuEquiDyn, size, seed, &[])
}
