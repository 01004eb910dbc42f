//! Dynamic patterns: every rank computes its peers alone, so the ranks must agree.

use bluefog_topology::dynamic::{self, PeerRounds, Peers};
use bluefog_topology::{Error, Graph, Result};
use proptest::collection::vec;
use proptest::prelude::*;

#[track_caller]
fn assert_ends_agree(size: usize, pattern: impl Fn(usize) -> Result<PeerRounds>) {
    let mut ranks: Vec<_> = (0..size).map(|rank| pattern(rank).unwrap()).collect();
    for t in 0..30 {
        let round: Vec<Peers> = ranks.iter_mut().filter_map(Iterator::next).collect();
        for (rank, peers) in round.iter().enumerate() {
            let senders: Vec<_> = (0..size).filter(|&other| round[other].send == [rank]).collect();
            assert_eq!(peers.receive, senders, "rank {rank} of {size} in round {t}");
        }
    }
}

fn sent(rounds: Result<PeerRounds>, count: usize) -> Vec<usize> {
    rounds.unwrap().take(count).flat_map(|peers| peers.send).collect()
}

proptest! {
    #[test]
    fn one_peer_ends_agree_on_any_graph(links in vec((0..7_usize, 0..7_usize), 0..30)) {
        let graph = Graph::from_edges(7, links.into_iter().map(|(a, b)| (a, b, 1.0)))?;
        assert_ends_agree(7, |rank| dynamic::one_peer(&graph, rank));
    }
}

#[test]
fn machine_patterns_ends_agree() {
    for machines in 1..=6 {
        for local in 3..=7 {
            let world = machines * local;
            assert_ends_agree(world, |rank| dynamic::inner_outer_ring(world, local, rank));
            assert_ends_agree(world, |rank| dynamic::inner_outer_exponential(world, local, rank));
            assert_ends_agree(machines, |machine| {
                dynamic::exponential_machines(world, local, machine * local + 1, 1)
            });
        }
    }
}

#[test]
fn machines_hop_by_powers_of_two() {
    assert_eq!(sent(dynamic::exponential_machines(10, 2, 7, 1), 4), [4, 0, 2, 4]);
    assert_eq!(sent(dynamic::exponential_machines(8, 2, 0, 0), 3), [1, 2, 1]);
}

#[test]
fn the_inner_ring_skips_the_rank_that_is_outside() {
    assert_eq!(sent(dynamic::inner_outer_ring(6, 3, 0), 4), [3, 2, 1, 3]);
    assert_eq!(sent(dynamic::inner_outer_exponential(12, 4, 0), 6), [4, 3, 1, 2, 4, 3]);
}

#[test]
fn bad_layouts_are_named() {
    let error = |rounds: Result<PeerRounds>| rounds.unwrap_err();
    assert_eq!(
        error(dynamic::inner_outer_ring(8, 2, 0)),
        Error::LocalSize { local_size: 2, least: 3 }
    );
    assert_eq!(
        error(dynamic::inner_outer_exponential(8, 3, 0)),
        Error::UnevenMachines { world_size: 8, local_size: 3 }
    );
    assert_eq!(
        error(dynamic::exponential_machines(8, 4, 5, 2)),
        Error::LocalRank { rank: 5, local_rank: 2, expected: 1 }
    );
}
