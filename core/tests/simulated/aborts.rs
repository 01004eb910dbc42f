use bluefog_core::{Fault, ops};
use proptest::prelude::*;

use super::*;

fn gossip(sim: &mut Simulation, rank: Rank, size: usize, len: usize, salt: usize) -> Handle {
    let weights = edges(&[(rank + size - 1) % size], &[(rank + 1) % size]);
    sim.start(rank, ops::neighbor_allreduce(operands(sample(rank, len, salt), true), weights))
}

fn assert_all_can_gossip(sim: &mut Simulation, size: usize, len: usize) {
    let resume_and_gossip = |rank| {
        sim.act(rank, |engine| engine.resume());
        gossip(sim, rank, size, len, 9)
    };
    let handles: Vec<_> = (0..size).map(resume_and_gossip).collect();
    for (rank, handle) in handles.into_iter().enumerate() {
        let pairs = sample(rank, len, 9).into_iter().zip(sample((rank + size - 1) % size, len, 9));
        assert_close(&values(sim, handle), &pairs.map(|(a, b)| (a + b) / 2.0).collect::<Vec<_>>());
    }
    assert_nothing_is_left(sim);
}

proptest! {
    /// Each rank has got as far as some epoch and some call when some of them fail.
    #[test]
    fn after_an_abort_no_call_is_left_and_all_ranks_meet_again(
        ranks in prop::collection::vec((0..2, 0..4usize, any::<bool>()), 2..6),
        len in 0..100usize,
        seed: u64,
    ) {
        let (size, mut handles) = (ranks.len(), Vec::new());
        let mut sim = Simulation::new(size, seed);
        for (rank, &(epochs, calls, fails)) in ranks.iter().enumerate() {
            (0..epochs).for_each(|_| sim.act(rank, |engine| engine.next_epoch()));
            handles.extend((0..calls).map(|salt| gossip(&mut sim, rank, size, len, salt)));
            if fails || rank == size - 1 {
                sim.act(rank, |engine| engine.abort("typo", ""));
            }
        }
        sim.settle();
        prop_assert!(handles.iter().all(Handle::is_done));
        assert_all_can_gossip(&mut sim, size, len);
    }

    #[test]
    fn calls_fail_with_the_reason_until_the_rank_resumes(seed: u64) {
        let mut sim = Simulation::new(3, seed);
        let waiting = sim.start(0, ops::barrier());
        sim.act(2, |engine| engine.abort("typo", ""));
        sim.settle();
        sim.act(1, |engine| engine.next_epoch());
        for handle in [waiting, sim.start(1, ops::barrier()), sim.start(2, ops::barrier())] {
            let expected = Fault::Aborted { rank: 2, reason: "typo".into() };
            prop_assert_eq!(error(&mut sim, handle).fault, expected);
        }
        assert_all_can_gossip(&mut sim, 3, 20);
    }

    #[test]
    fn a_rank_that_sits_out_several_aborts_catches_up(seed: u64) {
        let mut sim = Simulation::new(3, seed);
        for rank in [0, 1, 0] {
            sim.act(rank, |engine| engine.resume());
            sim.act(rank, |engine| engine.abort(&"é".repeat(5000), ""));
            sim.settle();
        }
        assert_all_can_gossip(&mut sim, 3, 20);
    }
}
