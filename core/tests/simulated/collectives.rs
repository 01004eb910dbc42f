use bluefog_core::ops::{allreduce, barrier, broadcast};
use proptest::prelude::*;

use super::*;

/// Lengths on both sides of the limit for riding with the header allgather.
fn len() -> impl Strategy<Value = usize> {
    prop_oneof![0..40usize, 1000..9000usize]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn allreduce_gives_every_rank_the_sum_in_rank_order(size in 1..10usize, len in len(), average: bool, in_place: bool, seed: u64) {
        let mut sim = Simulation::with_chunk(size, seed, 1024);
        let handles: Vec<_> = (0..size).map(|rank| sim.start(rank, allreduce(operands(sample(rank, len, 0), in_place), average))).collect();
        let add = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        let sum = (0..size).map(|rank| sample(rank, len, 0)).reduce(add).unwrap();
        let want: Vec<f64> = sum.iter().map(|x| if average { x * (1.0 / size as f64) } else { *x }).collect();
        for handle in handles {
            prop_assert_eq!(&values::<f64>(&mut sim, handle), &want);
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn broadcast_gives_every_rank_the_roots_tensor(size in 1..10usize, root: usize, len in len(), in_place: bool, seed: u64) {
        let (mut sim, root) = (Simulation::with_chunk(size, seed, 1024), root % size);
        let handles: Vec<_> = (0..size).map(|rank| sim.start(rank, broadcast(operands(sample(rank, 2 * len, 0), in_place), root))).collect();
        for handle in handles {
            prop_assert_eq!(values::<f64>(&mut sim, handle), sample(root, 2 * len, 0));
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn a_barrier_holds_everyone_until_the_last(size in 2..20usize, last: usize, seed: u64) {
        let mut sim = Simulation::new(size, seed);
        let mut handles: Vec<_> = (0..size).filter(|&rank| rank != last % size).map(|rank| sim.start(rank, barrier())).collect();
        sim.settle();
        prop_assert!(!handles.iter().any(Handle::is_done));
        handles.push(sim.start(last % size, barrier()));
        sim.settle();
        prop_assert!(handles.iter().all(|handle| handle.is_done() && handle.error().is_none()));
    }
}

fn allreduce_traffic(size: usize, len: usize) -> bluefog_links::Traffic {
    let mut sim = Simulation::with_chunk(size, 0, 1 << 16);
    for rank in 0..size {
        sim.start(rank, allreduce(operands(vec![1f32; len], true), true));
    }
    assert_nothing_is_left(&mut sim);
    sim.network.traffic()
}

#[test]
fn a_small_allreduce_takes_log_n_rounds() {
    // In each of eight rounds a rank sends an offer, a want and at most one chunk.
    assert!(allreduce_traffic(200, 1).messages <= 200 * 8 * 3);
}

#[test]
fn a_large_allreduce_moves_the_fewest_bytes() {
    assert_eq!(allreduce_traffic(5, 100_000).payload, 2 * (5 - 1) * 400_000);
}
