use std::sync::Arc;

use bluefog_core::ops::{
    hierarchical_neighbor_allreduce, machine_allreduce, sharded_neighbor_allreduce,
};
use bluefog_core::{Cause, Machines};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;

/// The most machines in a job.
const MOST: usize = 4;
const OWN_WEIGHT: f64 = 0.3;

/// Machines of any sizes, whose ranks need not be consecutive.
fn machines() -> impl Strategy<Value = Arc<Machines>> {
    vec(0..MOST, 1..11).prop_map(|labels| Arc::new(Machines::new(&labels)))
}

/// Lengths on both sides of the limits for riding with the header allgather.
fn len() -> impl Strategy<Value = usize> {
    prop_oneof![0..40usize, 1000..10_000usize]
}

/// For each receiving and sending machine, the sender's scale and the receiver's weight.
type Links = Vec<Vec<Option<(f64, f64)>>>;

fn links() -> impl Strategy<Value = Links> {
    vec(vec(option::of((-1.0..1.0, -1.0..1.0)), MOST), MOST)
}

fn weights(links: &Links, count: usize, machine: usize) -> Weights {
    Weights {
        own: OWN_WEIGHT,
        sources: (0..count).filter_map(|peer| Some((peer, links[machine][peer]?.1))).collect(),
        destinations: (0..count).filter_map(|peer| Some((peer, links[peer][machine]?.0))).collect(),
        declined: Vec::new(),
    }
}

/// The sum or mean of a machine's samples, added in order of rank.
fn total(members: &[Rank], len: usize, average: bool) -> Vec<f64> {
    let add = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    let sum = members.iter().map(|&rank| sample(rank, len, 0)).reduce(add).unwrap();
    let scale = if average { 1.0 / members.len() as f64 } else { 1.0 };
    sum.iter().map(|x| x * scale).collect()
}

fn dense_product(machines: &Machines, links: &Links, machine: usize, len: usize) -> Vec<f64> {
    let mut sum = vec![0.0; len];
    for (peer, link) in links[machine].iter().enumerate().take(machines.count()) {
        let own = if peer == machine { OWN_WEIGHT } else { 0.0 };
        let factor = own + link.map_or(0.0, |(scale, weight)| scale * weight);
        let mean = total(machines.members(peer), len, true);
        sum.iter_mut().zip(mean).for_each(|(sum, x)| *sum += factor * x);
    }
    sum
}

fn start_hierarchical(
    sim: &mut Simulation,
    machines: &Arc<Machines>,
    links: &Links,
    len: impl Fn(Rank) -> usize,
) -> Vec<Handle> {
    let start = |rank| {
        let weights = weights(links, machines.count(), machines.machine_of(rank));
        let operands = operands(sample(rank, len(rank), 0), rank % 2 == 0);
        sim.start(rank, hierarchical_neighbor_allreduce(operands, weights, machines.clone()))
    };
    (0..machines.ranks()).map(start).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn each_machine_reduces_its_own_tensors(machines in machines(), lens in vec(len(), MOST), average: bool, in_place: bool, seed: u64) {
        let mut sim = Simulation::with_chunk(machines.ranks(), seed, 1024);
        let call = |rank| machine_allreduce(operands(sample(rank, lens[machines.machine_of(rank)], 0), in_place), average, machines.clone());
        let handles: Vec<_> = (0..machines.ranks()).map(|rank| sim.start(rank, call(rank))).collect();
        for (rank, handle) in handles.into_iter().enumerate() {
            let machine = machines.machine_of(rank);
            prop_assert_eq!(values::<f64>(&mut sim, handle), total(machines.members(machine), lens[machine], average));
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn hierarchical_gossip_is_the_dense_product_of_the_means(machines in machines(), links in links(), len in len(), seed: u64) {
        let mut sim = Simulation::with_chunk(machines.ranks(), seed, 1024);
        let handles = start_hierarchical(&mut sim, &machines, &links, |_| len);
        let results: Vec<Vec<f64>> = handles.into_iter().map(|handle| values(&mut sim, handle)).collect();
        for (rank, result) in results.iter().enumerate() {
            let machine = machines.machine_of(rank);
            assert_close(result, &dense_product(&machines, &links, machine, len));
            prop_assert_eq!(result, &results[machines.members(machine)[0]]);
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn in_shards_it_is_the_same_but_that_larger_machines_take_less(machines in machines(), links in links(), len in len(), seed: u64) {
        let (mut sim, count) = (Simulation::with_chunk(machines.ranks(), seed, 1024), machines.count());
        let start = |rank| {
            let (operands, weights) = (operands(sample(rank, len, 0), rank % 2 == 0), weights(&links, count, machines.machine_of(rank)));
            sim.start(rank, sharded_neighbor_allreduce(operands, weights, machines.clone()))
        };
        let handles: Vec<_> = (0..machines.ranks()).map(start).collect();
        let least = (0..count).map(|machine| machines.members(machine).len()).min().unwrap();
        for (rank, handle) in handles.into_iter().enumerate() {
            let machine = machines.machine_of(rank);
            let (members, product) = (machines.members(machine), dense_product(&machines, &links, machine, len));
            let factor = |peer: usize| links[machine][peer].map_or(0.0, |(scale, weight)| if peer == machine { scale * weight } else { weight });
            let (kept, share) = (OWN_WEIGHT + (0..count).map(factor).sum::<f64>(), least as f64 / members.len() as f64);
            let blend = |(mixed, mean): (f64, f64)| share * mixed + (1.0 - share) * kept * mean;
            let expected: Vec<_> = product.into_iter().zip(total(members, len, true)).map(blend).collect();
            assert_close(&values(&mut sim, handle), &expected);
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn a_wrong_length_fails_its_machine_and_those_linked_to_it(machines in machines(), links in links(), len in len(), odd: usize, seed: u64) {
        let (mut sim, odd) = (Simulation::with_chunk(machines.ranks(), seed, 1024), odd % machines.ranks());
        let home = machines.machine_of(odd);
        let is_linked = |machine: usize| machine != home && (links[machine][home].is_some() || links[home][machine].is_some());
        let is_noticed = machines.members(home).len() > 1 || (0..machines.count()).any(is_linked);
        let handles = start_hierarchical(&mut sim, &machines, &links, |rank| len + usize::from(rank == odd));
        for (rank, handle) in handles.into_iter().enumerate() {
            let machine = machines.machine_of(rank);
            if is_linked(machine) || machine == home && is_noticed {
                let error = error(&mut sim, handle);
                prop_assert_eq!(error.cause(), Cause::Mismatch);
                prop_assert!(error.to_string().contains(&format!("rank {odd} called")), "{}", error);
            } else if machine != home {
                assert_close(&values(&mut sim, handle), &dense_product(&machines, &links, machine, len));
            }
        }
        assert_nothing_is_left(&mut sim);
    }
}
