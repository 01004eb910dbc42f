use bluefog_core::Element;
use bluefog_core::ops::neighbor_allreduce;
use half::{bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// What the receiver of a possible edge does with it, and the weights at its two ends.
#[derive(Clone, Copy, Debug)]
enum Edge {
    Absent,
    Declined,
    Used { scale: f64, weight: f64 },
}

#[derive(Clone, Debug)]
struct Round {
    /// The row is the receiver.
    edges: Vec<Vec<Edge>>,
    own: Vec<f64>,
    len: usize,
    in_place: Vec<bool>,
    dtype: usize,
}

fn round(size: usize) -> impl Strategy<Value = Round> {
    let used = (-1.0..1.0, -1.0..1.0).prop_map(|(scale, weight)| Edge::Used { scale, weight });
    let edge = prop_oneof![3 => Just(Edge::Absent), 1 => Just(Edge::Declined), 4 => used];
    // Around multiples of a chunk, in every element size.
    let len =
        (0..30usize, 0..3usize).prop_map(|(chunks, extra)| (chunks * 8 + extra).saturating_sub(1));
    (vec(vec(edge, size), size), vec(-1.0..1.0, size), len, vec(any::<bool>(), size), 0..4usize)
        .prop_map(|(edges, own, len, in_place, dtype)| Round { edges, own, len, in_place, dtype })
}

impl Round {
    fn weights(&self, rank: Rank) -> Weights {
        let mut weights = Weights { own: self.own[rank], ..Weights::default() };
        for peer in 0..self.own.len() {
            match self.edges[rank][peer] {
                Edge::Used { weight, .. } => weights.sources.push((peer, weight)),
                Edge::Declined if peer != rank => weights.declined.push(peer),
                _ => {}
            }
            match self.edges[peer][rank] {
                Edge::Used { scale, .. } => weights.destinations.push((peer, scale)),
                Edge::Declined if peer != rank => weights.destinations.push((peer, 1.0)),
                _ => {}
            }
        }
        weights
    }

    fn start(&self, sim: &mut Simulation, rank: Rank, salt: usize) -> Handle {
        let (x, in_place) = (sample(rank, self.len, salt).into_iter(), self.in_place[rank]);
        let operands = match self.dtype {
            0 => operands(x.collect(), in_place),
            1 => operands(x.map(|x| x as f32).collect(), in_place),
            2 => operands(x.map(f16::from_f64).collect(), in_place),
            _ => operands(x.map(bf16::from_f64).collect(), in_place),
        };
        sim.start(
            rank,
            neighbor_allreduce(operands, self.weights(rank)).named(Some(&salt.to_string())),
        )
    }

    /// The result, checked against the dense product.
    fn finish(&self, sim: &mut Simulation, handle: Handle, rank: Rank, salt: usize) -> Vec<f64> {
        fn widened<T: Element + Into<f64>>(sim: &mut Simulation, handle: Handle) -> Vec<f64> {
            values::<T>(sim, handle).into_iter().map(T::into).collect()
        }
        let (got, tolerance) = match self.dtype {
            0 => (widened::<f64>(sim, handle), 1e-14),
            1 => (widened::<f32>(sim, handle), 3e-6),
            2 => (widened::<f16>(sim, handle), 6e-3),
            _ => (widened::<bf16>(sim, handle), 5e-2),
        };
        let mut want: Vec<f64> =
            sample(rank, self.len, salt).iter().map(|x| x * self.own[rank]).collect();
        for (peer, edge) in self.edges[rank].iter().enumerate() {
            if let Edge::Used { scale, weight } = edge {
                want.iter_mut()
                    .zip(sample(peer, self.len, salt))
                    .for_each(|(sum, x)| *sum += scale * weight * x);
            }
        }
        assert_eq!(got.len(), want.len());
        assert!(
            got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= tolerance),
            "{got:?} != {want:?}"
        );
        got
    }
}

/// Some rounds, and an order in which to start every pair of a round and a rank.
fn job() -> impl Strategy<Value = (usize, Vec<Round>, Vec<usize>)> {
    (1..7usize, 1..5usize).prop_flat_map(|(size, rounds)| {
        let order = Just((0..size * rounds).collect::<Vec<_>>()).prop_shuffle();
        (Just(size), vec(round(size), rounds), order)
    })
}

proptest! {
    #[test]
    fn any_graph_and_order_gives_the_dense_product_in_the_same_bits((size, rounds, order) in job(), seed: u64) {
        let run = |mut sim: Simulation| {
            let calls = order.iter().map(|call| (call % size, call / size));
            let handles: Vec<_> = calls.clone().map(|(rank, salt)| rounds[salt].start(&mut sim, rank, salt)).collect();
            let finish = |((rank, salt), handle): ((Rank, usize), Handle)| rounds[salt].finish(&mut sim, handle, rank, salt);
            let results: Vec<_> = calls.zip(handles).map(finish).collect();
            assert_nothing_is_left(&mut sim);
            results
        };
        prop_assert_eq!(run(Simulation::new(size, seed)), run(Simulation::with_chunk(size, !seed, 4096)));
    }
}

#[test]
fn a_rank_waits_only_for_its_neighbours() {
    let mut sim = Simulation::new(3, 0);
    let handles = [0, 1].map(|rank| {
        sim.start(
            rank,
            neighbor_allreduce(
                operands(vec![rank as f64; 99], true),
                edges(&[1 - rank], &[1 - rank]),
            ),
        )
    });
    for handle in handles {
        assert_eq!(values::<f64>(&mut sim, handle), [0.5; 99]);
    }
}

#[test]
fn calls_counted_per_edge_match_by_their_order_on_it() {
    for seed in 0..50 {
        let mut sim = Simulation::new(3, seed);
        let mut call = |rank, x: f64, sources: &[Rank], destinations: &[Rank]| {
            sim.start(
                rank,
                neighbor_allreduce(operands(vec![x; 50], false), edges(sources, destinations))
                    .per_edge(),
            )
        };
        // Rank 0 talks to rank 2 first, which rank 1 never hears of; then it sends and receives
        // in two calls what rank 1 does in one.
        let calls = [
            (call(0, 0.0, &[2], &[2]), 4.0),
            (call(0, 1.0, &[], &[1]), 1.0),
            (call(0, 2.0, &[1], &[]), 3.0),
            (call(1, 4.0, &[0], &[0]), 2.5),
            (call(2, 8.0, &[0], &[0]), 4.0),
        ];
        for (handle, want) in calls {
            assert_eq!(values::<f64>(&mut sim, handle), [want; 50]);
        }
        assert_nothing_is_left(&mut sim);
    }
}

#[test]
fn messages_per_rank_do_not_grow_with_the_job() {
    let per_rank = |size: usize| {
        let mut sim = Simulation::new(size, 1);
        for rank in 0..size {
            let weights = edges(&[(rank + size - 2) % size], &[(rank + 2) % size]);
            sim.start(rank, neighbor_allreduce(operands(sample(rank, 100, 0), false), weights));
        }
        assert_nothing_is_left(&mut sim);
        sim.network.traffic().messages as f64 / size as f64
    };
    assert_eq!(per_rank(8), per_rank(4096));
}
