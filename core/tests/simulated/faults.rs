use bluefog_core::ops::{allreduce, barrier, broadcast, neighbor_allreduce, rejected};
use bluefog_core::{Cause, Fault, Operation};
use proptest::prelude::*;

use super::*;

fn gossip(len: usize, sources: &[Rank], destinations: &[Rank]) -> Operation {
    neighbor_allreduce(operands(vec![1.0f32; len], true), edges(sources, destinations))
}

fn assert_the_next_call_works(sim: &mut Simulation, size: usize) {
    let handles: Vec<_> = (0..size)
        .map(|rank| sim.start(rank, allreduce(operands(vec![1i64], true), false)))
        .collect();
    for handle in handles {
        assert_eq!(values::<i64>(sim, handle), [size as i64]);
    }
    assert_nothing_is_left(sim);
}

#[test]
fn a_wrong_shape_fails_both_ends_and_spares_their_other_neighbours() {
    for seed in 0..100 {
        let mut sim = Simulation::new(3, seed);
        let odd = sim.start(0, gossip(300, &[1], &[1]).named(Some("w")));
        let middle = sim.start(1, gossip(400, &[0, 2], &[0, 2]).named(Some("w")));
        let bystander = sim.start(2, gossip(400, &[1], &[1]).named(Some("w")));
        for (rank, handle) in [(0, odd), (1, middle)] {
            assert_eq!(
                error(&mut sim, handle).to_string(),
                format!(
                    "neighbor_allreduce \"w\" on rank {rank}: rank 0 called neighbor_allreduce on float32 of shape [300], \
                     but rank 1 called neighbor_allreduce on float32 of shape [400]"
                )
            );
        }
        assert_eq!(values::<f32>(&mut sim, bystander), [1.0; 400]);
        assert_the_next_call_works(&mut sim, 3);
    }
}

#[test]
fn an_edge_that_one_end_lists_fails_that_end() {
    for (seed, len) in (0..100).zip([1, 500].into_iter().cycle()) {
        let mut sim = Simulation::new(2, seed);
        let sender = sim.start(0, gossip(len, &[], &[1]));
        sim.start(1, gossip(len, &[], &[]));
        assert_eq!(error(&mut sim, sender).fault, Fault::NotReceived { sender: 0, receiver: 1 });
        sim.start(0, gossip(len, &[], &[]));
        let receiver = sim.start(1, gossip(len, &[0], &[]));
        assert_eq!(error(&mut sim, receiver).fault, Fault::NotSent { sender: 0, receiver: 1 });
        assert_the_next_call_works(&mut sim, 2);
    }
}

#[test]
fn a_stray_edge_also_fails_an_end_that_is_still_in_the_call() {
    let mut sim = Simulation::new(3, 0);
    let (waiting, stray) = (sim.start(0, gossip(9, &[1], &[])), sim.start(2, gossip(9, &[], &[0])));
    let fault = Fault::NotReceived { sender: 2, receiver: 0 };
    assert_eq!(error(&mut sim, stray).fault, fault);
    let source = sim.start(1, gossip(9, &[], &[0]));
    assert_eq!(error(&mut sim, waiting).fault, fault);
    assert_eq!(values::<f32>(&mut sim, source), [1.0; 9]);
}

#[test]
fn rejected_arguments_take_their_key_and_reach_the_peer() {
    for seed in 0..20 {
        let mut sim = Simulation::new(2, seed);
        let bad = sim.start(0, gossip(9, &[7], &[1]));
        let peer = sim.start(1, gossip(9, &[0], &[0]));
        let reason = "source rank 7 is out of range: the job has 0 to 1";
        let (bad, peer) = (error(&mut sim, bad), error(&mut sim, peer));
        assert_eq!((bad.cause(), peer.cause()), (Cause::Arguments, Cause::Mismatch));
        assert_eq!(bad.to_string(), format!("neighbor_allreduce on rank 0: {reason}"));
        assert_eq!(peer.fault, Fault::Rejected { rank: 0, reason: reason.into() });
        assert_the_next_call_works(&mut sim, 2);
    }
}

#[test]
fn a_peer_that_has_ended_says_so() {
    for seed in 0..20 {
        let mut sim = Simulation::new(2, seed);
        let waiting = sim.start(0, gossip(500, &[1], &[1]));
        sim.act(1, |engine| engine.next_epoch());
        assert_eq!(error(&mut sim, waiting).cause(), Cause::PeerLost(1));
        sim.act(0, |engine| engine.next_epoch());
        assert_the_next_call_works(&mut sim, 2);
    }
}

fn odd_call(which: usize, len: usize) -> Operation {
    match which {
        0 => allreduce(operands(vec![1f32; len + 1], true), true),
        1 => allreduce(operands(vec![1f32; 50_000], true), true),
        2 => allreduce(operands(vec![1f64; len], true), true),
        3 => allreduce(operands(vec![1f32; len], true), false),
        4 => broadcast(operands(vec![1f32; len], true), 0),
        5 => barrier(),
        6 => rejected("é".repeat(5000)),
        _ => gossip(len, &[], &[]),
    }
}

proptest! {
    #[test]
    fn one_odd_call_fails_a_collective_on_all_ranks(size in 2..14usize, odd: usize, which in 0..8usize, large: bool, seed: u64) {
        let (mut sim, odd, len) = (Simulation::new(size, seed), odd % size, if large { 20_000 } else { 3 });
        let call = |rank| if rank == odd { odd_call(which, len) } else { allreduce(operands(vec![1f32; len], true), true) };
        let handles: Vec<_> = (0..size).map(|rank| sim.start(rank, call(rank))).collect();
        for (rank, handle) in handles.into_iter().enumerate() {
            if rank != odd || which < 6 {
                let error = error(&mut sim, handle);
                prop_assert_eq!(error.cause(), Cause::Mismatch);
                prop_assert!(error.fault.to_string().contains(&format!("rank {odd} ")), "{}", error);
            }
        }
        assert_the_next_call_works(&mut sim, size);
    }

    #[test]
    fn abandoning_at_any_moment_leaves_right_results_or_named_errors(size in 2..7usize, collective: bool, seed: u64) {
        let (mut sim, len) = (Simulation::with_chunk(size, seed, 8192), 20_000);
        let call = |rank| match collective {
            true => allreduce(operands(vec![1f32; len], true), true),
            false => gossip(len, &[(rank + 1) % size], &[(rank + size - 1) % size]),
        };
        let handles: Vec<_> = (0..size).map(|rank| sim.start(rank, call(rank))).collect();
        sim.act(0, |engine| engine.abandon(&handles[0]));
        for handle in handles {
            match sim.wait(handle).expect("the job hangs") {
                Ok(result) => prop_assert_eq!(result.unwrap().to_vec(), Some(vec![1f32; len])),
                Err(error) => prop_assert_eq!(error.fault, Fault::Abandoned { rank: 0 }),
            }
        }
        assert_the_next_call_works(&mut sim, size);
    }
}
