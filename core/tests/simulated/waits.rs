//! What a call finds when it asks why it waits.

use bluefog_core::ops::{allreduce, barrier, drain, neighbor_allreduce};
use bluefog_core::{Diagnosis, MAX_IN_FLIGHT, Operation};

use super::*;

fn gossip(peer: Rank, name: &str) -> Operation {
    neighbor_allreduce(operands(vec![1f32; 50], true), edges(&[peer], &[peer])).named(Some(name))
}

fn wait_in(sim: &mut Simulation, rank: Rank, operation: Operation) -> Handle {
    let handle = sim.start(rank, operation);
    sim.engines[rank].set_blocked(Some((&handle, true)));
    handle
}

fn diagnosis(sim: &mut Simulation, rank: Rank, handle: &Handle) -> Diagnosis {
    sim.act(rank, |engine| engine.send_probe(handle));
    sim.settle();
    sim.engines[rank].diagnose(handle).expect("the call waits")
}

#[test]
fn a_chain_of_waits_leads_to_the_rank_that_computes_and_is_no_deadlock() {
    for seed in 0..50 {
        let mut sim = Simulation::new(3, seed);
        let first = wait_in(&mut sim, 0, gossip(1, "a"));
        wait_in(&mut sim, 1, gossip(2, "b"));
        let found = diagnosis(&mut sim, 0, &first);
        let chain =
            "rank 1, which waits in neighbor_allreduce \"b\" for rank 2, which is computing";
        assert_eq!((&*found.awaited, found.culprit, found.is_deadlock), (chain, Some(2), false));
    }
}

#[test]
fn a_circle_of_any_length_is_a_deadlock_but_a_rank_that_waits_for_one_is_not_in_it() {
    for (seed, circle) in (0..60).zip((2..30).cycle()) {
        let mut sim = Simulation::new(circle + 1, seed);
        let call = |rank| gossip((rank + 1) % circle, &format!("call of {rank}"));
        let handles: Vec<_> =
            (0..=circle).map(|rank| wait_in(&mut sim, rank, call(rank))).collect();
        assert!(diagnosis(&mut sim, 0, &handles[0]).is_deadlock);
        assert!(!diagnosis(&mut sim, circle, &handles[circle]).is_deadlock);
    }
}

#[test]
fn calls_that_cross_are_no_deadlock_while_a_program_runs_or_once_it_has_made_both() {
    for seed in 0..200 {
        let mut sim = Simulation::new(2, seed);
        let first = wait_in(&mut sim, 0, gossip(1, "a"));
        let other = sim.start(1, gossip(0, "b"));
        assert!(!diagnosis(&mut sim, 0, &first).is_deadlock);
        // The probe may leave before rank 1's header has come.
        sim.start(1, gossip(0, "a"));
        sim.engines[1].set_blocked(Some((&other, true)));
        sim.act(0, |engine| engine.send_probe(&first));
        while let Some(found) = sim.engines[0].diagnose(&first) {
            assert!(!found.is_deadlock && sim.step());
        }
    }
}

#[test]
fn every_member_of_a_collective_finds_its_straggler() {
    let (mut sim, sum) = (Simulation::new(40, 0), || allreduce(operands(vec![1i64], true), false));
    let ranks = (0..40).filter(|&rank| rank != 17);
    let handles: Vec<_> = ranks.map(|rank| (rank, wait_in(&mut sim, rank, sum()))).collect();
    sim.settle();
    for (rank, handle) in &handles {
        let found = diagnosis(&mut sim, *rank, handle);
        assert!(found.awaited.contains("computing") && !found.is_deadlock, "{found:?}");
        assert_eq!(found.culprit, Some(17), "{found:?}");
    }
}

#[test]
fn a_call_beyond_the_limit_is_refused_and_takes_its_key() {
    let mut sim = Simulation::new(2, 0);
    let handles: Vec<_> = (0..=MAX_IN_FLIGHT).map(|_| sim.start(0, barrier())).collect();
    let rejection = handles[MAX_IN_FLIGHT].error().expect("it is rejected at once");
    assert!(rejection.to_string().contains("65536 calls are in flight"), "{rejection}");
    assert!(!handles[MAX_IN_FLIGHT - 1].is_done());
}

#[test]
fn a_rank_that_waits_in_join_can_make_no_call() {
    let mut sim = Simulation::new(2, 0);
    let (drained, rejected) = (sim.start(0, drain()), sim.start(0, barrier()));
    assert!(error(&mut sim, rejected).to_string().contains("another thread waits in join"));
    sim.settle();
    sim.start(1, drain());
    assert_eq!(values::<u64>(&mut sim, drained), [1]);
}
