use bluefog_core::ops::{allgather, neighbor_allgather};
use bluefog_core::{Cause, Fault};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;

use super::*;

/// Lengths whose total falls on both sides of the limit for riding with the header allgather.
fn lengths() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1 => Just(0), 3 => 1..40usize, 2 => 1000..6000usize], 1..9)
}

/// Each rank's length, and its sources in any order, itself included.
fn graph() -> impl Strategy<Value = (Vec<usize>, Vec<Vec<Rank>>)> {
    vec(0..70usize, 1..7).prop_flat_map(|lens| {
        let size = lens.len();
        let sources = subsequence((0..size).collect::<Vec<_>>(), 0..=size).prop_shuffle();
        (Just(lens), vec(sources, size))
    })
}

fn concatenated(lens: &[usize], ranks: impl IntoIterator<Item = Rank>) -> Vec<f64> {
    ranks.into_iter().flat_map(|rank| sample(rank, lens[rank], 0)).collect()
}

/// Starts every rank's call. That of `odd` has another dtype.
fn start_neighbours(
    sim: &mut Simulation,
    (lens, sources): (&[usize], &[Vec<Rank>]),
    per_edge: bool,
    odd: Option<Rank>,
) -> Vec<Handle> {
    let start = |rank| {
        let destinations = (0..lens.len()).filter(|&peer| sources[peer].contains(&rank)).collect();
        let tensor = match odd == Some(rank) {
            true => vec![0i64; lens[rank]].into(),
            false => sample(rank, lens[rank], 0).into(),
        };
        let call = neighbor_allgather(tensor, sources[rank].clone(), destinations);
        sim.start(rank, if per_edge { call.per_edge() } else { call })
    };
    (0..lens.len()).map(start).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn allgather_concatenates_any_lengths_in_order_of_rank(lens in lengths(), seed: u64) {
        let (size, mut sim) = (lens.len(), Simulation::with_chunk(lens.len(), seed, 1024));
        let handles: Vec<_> = (0..size).map(|rank| sim.start(rank, allgather(sample(rank, lens[rank], 0).into()))).collect();
        for handle in handles {
            prop_assert_eq!(values::<f64>(&mut sim, handle), concatenated(&lens, 0..size));
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn one_odd_dtype_fails_an_allgather_on_all_ranks(size in 2..12usize, odd: usize, seed: u64) {
        let mut sim = Simulation::new(size, seed);
        let tensor = |rank| if rank == odd % size { Tensor::from(vec![0i64; rank]) } else { sample(rank, rank, 0).into() };
        let handles: Vec<_> = (0..size).map(|rank| sim.start(rank, allgather(tensor(rank)))).collect();
        for handle in handles {
            let message = error(&mut sim, handle).to_string();
            prop_assert!(message.contains(&format!("rank {} called allgather on int64", odd % size)), "{}", message);
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn neighbor_allgather_concatenates_the_sources_in_their_order((lens, sources) in graph(), per_edge: bool, seed: u64) {
        let mut sim = Simulation::new(lens.len(), seed);
        // Two rounds are in flight at once.
        let rounds = [(); 2].map(|()| start_neighbours(&mut sim, (&lens, &sources), per_edge, None));
        for (handle, sources) in rounds.into_iter().flatten().zip(sources.iter().cycle()) {
            prop_assert_eq!(values::<f64>(&mut sim, handle), concatenated(&lens, sources.iter().copied()));
        }
        assert_nothing_is_left(&mut sim);
    }

    #[test]
    fn an_odd_dtype_fails_only_the_ends_of_its_edges((lens, sources) in graph(), odd: usize, per_edge: bool, seed: u64) {
        let (mut sim, odd) = (Simulation::new(lens.len(), seed), odd % lens.len());
        let is_linked = |rank: Rank| rank != odd && (sources[rank].contains(&odd) || sources[odd].contains(&rank));
        let handles = start_neighbours(&mut sim, (&lens, &sources), per_edge, Some(odd));
        for (rank, handle) in handles.into_iter().enumerate() {
            if is_linked(rank) || rank == odd && (0..lens.len()).any(is_linked) {
                let error = error(&mut sim, handle);
                prop_assert_eq!(error.cause(), Cause::Mismatch);
                prop_assert!(matches!(error.fault, Fault::Calls(_)), "{}", error);
            } else if rank != odd {
                prop_assert_eq!(values::<f64>(&mut sim, handle), concatenated(&lens, sources[rank].iter().copied()));
            }
        }
        assert_nothing_is_left(&mut sim);
    }
}
