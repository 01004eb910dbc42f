//! Schedules: their rounds and their spectral gaps.

use std::f64::consts::PI;

use bluefog_topology::limits::MAX_SIZE;
use bluefog_topology::schedules::{exponential, one_peer_exponential, ring};
use bluefog_topology::{Error, Graph, Result, Schedule, graphs};

#[track_caller]
fn assert_gap(schedule: Result<Schedule>, expected: f64, tolerance: f64) {
    let gap = schedule.unwrap().spectral_gap().unwrap();
    assert!((gap - expected).abs() <= tolerance, "{gap} is not {expected}");
}

#[test]
fn a_rings_gap_falls_with_the_square_of_its_size() {
    for size in [4, 8, 101, 100_000] {
        assert_gap(ring(size), 4.0 / 3.0 * (PI / size as f64).sin().powi(2), 1e-15);
    }
}

#[test]
fn an_exponential_graphs_gap_falls_with_its_degree() {
    for size in (2..=128_usize).step_by(2) {
        let degree = size.next_power_of_two().ilog2();
        assert_gap(exponential(size), 2.0 / f64::from(1 + degree), 1e-14);
    }
}

#[test]
fn one_peer_exponential_is_exact_only_for_powers_of_two() {
    for size in 1..=64_usize {
        let gap = one_peer_exponential(size).unwrap().spectral_gap().unwrap();
        assert_eq!(gap > 1.0 - 1e-12, size.is_power_of_two(), "{size} ranks: {gap}");
    }
    assert_gap(one_peer_exponential(6), 1.0 - 0.216506, 1e-6);
}

#[test]
fn a_stars_gap_is_one_over_its_size() {
    for size in [3, 10, 50, 10_000] {
        assert_gap(graphs::star(size, 1).map(Schedule::from), 1.0 / size as f64, 1e-12);
    }
}

#[test]
fn the_gap_follows_the_order_of_the_rounds() -> Result<()> {
    let mean = graphs::fully_connected(2)?;
    let copy_rank_zero = Graph::from_edges(2, [(0, 0, 1.0), (0, 1, 1.0)])?;
    assert_gap(Schedule::new(vec![mean.clone(), copy_rank_zero.clone()]), 1.0, 1e-12);
    assert_gap(Schedule::new(vec![copy_rank_zero, mean]), 0.0, 1e-12);
    Ok(())
}

#[test]
fn one_ranks_round_needs_nothing_the_size_of_the_job() -> Result<()> {
    let schedule = one_peer_exponential(MAX_SIZE)?;
    assert_eq!(schedule.period(), Some(31));
    let weights = schedule.weights(0, 31 + 30)?;
    assert_eq!(weights.destinations, [(1 << 30, 0.5)]);
    assert_eq!(weights.sources, [(MAX_SIZE - (1 << 30), 0.5)]);
    Ok(())
}

#[test]
fn rounds_must_exist_and_agree_in_size() -> Result<()> {
    assert_eq!(Schedule::new(vec![]), Err(Error::NoRounds));
    let rounds = vec![graphs::star(3, 0)?, graphs::star(4, 0)?];
    assert_eq!(Schedule::new(rounds), Err(Error::RoundSize { round: 1, size: 4, expected: 3 }));
    Ok(())
}

#[test]
fn a_gap_out_of_reach_is_an_error() -> Result<()> {
    for huge in [Graph::from_shifts(2, [(0, 1e200)])?, Graph::from_edges(2, [(0, 0, 1e200)])?] {
        let twice = Schedule::new(vec![huge.clone(), huge])?;
        assert_eq!(twice.spectral_gap(), Err(Error::Overflow));
    }
    Ok(())
}
