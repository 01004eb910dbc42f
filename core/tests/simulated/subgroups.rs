//! Calls among some of the ranks.

use std::sync::Arc;

use bluefog_core::ops::{self, PushSum, Update, Window, Write};
use bluefog_core::simulation::Simulation;
use bluefog_core::{Cause, Machines, Operation, Rank, Subgroup, Tensor};
use proptest::prelude::*;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::{assert_close, assert_nothing_is_left, edges, error, operands, values};

/// The call of the group's member `index`, whose tensor is filled with its rank in the job.
fn call(kind: usize, group: &Arc<Subgroup>, index: Rank, len: usize) -> Operation {
    let (size, own) = (group.ranks().len(), vec![group.ranks()[index] as f64; len]);
    let ring = edges(&[(index + size - 1) % size], &[(index + 1) % size]);
    let operation = match kind {
        0 => ops::allreduce(operands(own, true), false),
        1 => ops::broadcast(operands(own, false), size - 1),
        2 => ops::allgather(own.into()),
        3 => ops::neighbor_allreduce(operands(own, true), ring),
        4 => ops::neighbor_allreduce(operands(own, false), ring).per_edge(),
        _ => {
            let halves: Vec<_> = (0..size).map(|index| index % 2).collect();
            ops::machine_allreduce(operands(own, true), false, Arc::new(Machines::new(&halves)))
        }
    };
    operation.in_subgroup(group.clone())
}

fn expected(kind: usize, ranks: &[Rank], index: Rank, len: usize) -> Vec<f64> {
    let size = ranks.len();
    let value = match kind {
        0 => ranks.iter().sum::<Rank>() as f64,
        1 => ranks[size - 1] as f64,
        2 => return ranks.iter().flat_map(|&rank| vec![rank as f64; len]).collect(),
        3 | 4 => (ranks[index] + ranks[(index + size - 1) % size]) as f64 / 2.0,
        _ => ranks.iter().skip(index % 2).step_by(2).sum::<Rank>() as f64,
    };
    vec![value; len]
}

fn some_groups(rng: &mut SmallRng, size: usize) -> Vec<Arc<Subgroup>> {
    let draw = |number| {
        let member = rng.random_range(0..size);
        let ranks = (0..size).filter(|&rank| rank == member || rng.random()).collect();
        Arc::new(Subgroup::new(ranks, number))
    };
    (0..4).map(draw).collect()
}

proptest! {
    #[test]
    fn groups_that_overlap_never_meet(size in 1..8usize, len in 1..30usize, seed: u64) {
        let (mut sim, mut rng) = (Simulation::new(size, seed), SmallRng::seed_from_u64(seed));
        let (mut groups, mut started) = (some_groups(&mut rng, size), Vec::new());
        for rank in 0..size {
            groups.shuffle(&mut rng);
            for (group, index) in groups.iter().filter_map(|it| Some((it, it.rank_of(rank)?))) {
                for kind in 0..6 {
                    let handle = sim.start(rank, call(kind, group, index, len));
                    started.push((handle, expected(kind, group.ranks(), index, len)));
                }
            }
        }
        for (handle, want) in started {
            assert_close(&values(&mut sim, handle), &want);
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn a_sum_is_the_same_on_all_members_whoever_dies(size in 2..8usize, seed: u64) {
        let (mut sim, mut rng) = (Simulation::new(size, seed), SmallRng::seed_from_u64(seed));
        sim.set_survival(true);
        let (groups, victim) = (some_groups(&mut rng, size), rng.random_range(0..size));
        let (mut order, mut started) = (Vec::from_iter(0..size), Vec::new());
        order.shuffle(&mut rng);
        for rank in order {
            for (at, group) in groups.iter().enumerate() {
                let call = group.rank_of(rank).map(|index| call(0, group, index, 20));
                started.extend(call.map(|call| (at, rank, sim.start(rank, call))));
            }
            if rank == victim {
                sim.kill(victim);
            }
        }
        let mut sums = vec![None; groups.len()];
        for (at, _, handle) in started.into_iter().filter(|it| it.1 != victim) {
            let (got, ranks) = (values::<f64>(&mut sim, handle), groups[at].ranks());
            let missing = ranks.iter().sum::<Rank>() as f64 - got[0];
            assert!(missing == 0.0 || ranks.contains(&victim) && missing == victim as f64);
            assert_eq!(&got, sums[at].get_or_insert(vec![got[0]; 20]));
        }
        assert_nothing_is_left(&mut sim);
    }
}

#[test]
fn a_group_does_without_a_member_that_drains_and_ignores_another_rank_that_does() {
    for seed in 0..50 {
        let (mut sim, group) =
            (Simulation::new(4, seed), Arc::new(Subgroup::new(vec![1, 2, 3], 0)));
        let first = sim.start(3, call(0, &group, 2, 1));
        let _drains = [0, 2].map(|rank| sim.start(rank, ops::drain()));
        let second = sim.start(1, call(0, &group, 0, 1));
        assert_eq!([first, second].map(|it| values::<f64>(&mut sim, it)), [[4.0], [4.0]]);
    }
}

#[test]
fn a_window_goes_by_the_ranks_of_its_group() {
    let (mut sim, group) = (Simulation::new(4, 0), Arc::new(Subgroup::new(vec![3, 1], 0)));
    let tensor = |value: f64| Tensor::from(vec![value]);
    let windows = [0, 1].map(|index| Window::new("w", tensor(1.0), vec![1 - index]));
    let mut start = |rank, call: Operation| sim.start(rank, call.in_subgroup(group.clone()));
    let (push_sum, locks) = (PushSum::Off, true);
    let write = Write { adds: false, destinations: vec![(0, 1.0)], own: 1.0, locks, push_sum };
    let _created = [start(1, windows[0].create(true)), start(3, windows[1].create(true))];
    sim.settle();
    let put = sim.start(3, windows[1].write(tensor(6.0), write).in_subgroup(group.clone()));
    sim.wait(put).unwrap().unwrap();
    let update = Update { own: 1.0, sources: vec![(1, 1.0)], resets: false, locks, push_sum };
    let update = sim.start(1, windows[0].update(update, Some(tensor(0.0))).in_subgroup(group));
    assert_eq!(values::<f64>(&mut sim, update), [7.0]);
}

#[test]
fn errors_name_the_group_and_the_ranks_in_the_job() {
    let (mut sim, group) = (Simulation::new(4, 0), Arc::new(Subgroup::new(vec![1, 3], 0)));
    let bad = ops::broadcast(operands(vec![0.0], true), 2).in_subgroup(group.clone());
    let handles = [sim.start(3, bad), sim.start(1, call(1, &group, 0, 1))];
    let [own, peers] = handles.map(|it| error(&mut sim, it));
    assert_eq!(own.cause(), Cause::Arguments);
    assert_eq!(
        peers.to_string(),
        "broadcast of group [1, 3] on rank 1: rank 3 rejected its arguments to this call: \
         root_rank 2 is out of range: the group has 0 to 1"
    );
}
