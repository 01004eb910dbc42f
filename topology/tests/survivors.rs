//! What is left after losses still reaches the survivors' mean.

use bluefog_topology::{Graph, Schedule, graphs, schedules};
use proptest::prelude::*;

/// Neighbours on a ring meet in pairs, left and right in turn.
fn pairs(size: usize) -> Schedule {
    let round = |first| {
        let starts = (first..size).step_by(2).map(|a| [a, (a + 1) % size]);
        let edges = starts.flat_map(|[a, b]| [(a, a), (a, b), (b, a), (b, b)]);
        Graph::from_edges(size, edges.map(|(from, to)| (from, to, 0.5))).unwrap()
    };
    Schedule::new(vec![round(0), round(1)]).unwrap()
}

proptest! {
    #[test]
    fn survivors_reach_their_mean(half in 2..7usize, kind in 0..10usize, draws: [usize; 3]) {
        let size = 2 * half;
        let schedule = match kind {
            0 => schedules::ring(size).unwrap(),
            1 => schedules::exponential(size).unwrap(),
            2 => schedules::one_peer_exponential(size).unwrap(),
            3 => graphs::star(size, draws[0] % size).unwrap().into(),
            4 => graphs::mesh_grid(size, None).unwrap().into(),
            5 => schedules::base_k(size, 1 + draws[0] % 3).unwrap(),
            6 => schedules::prime_hyper_cuboid(size).unwrap(),
            7 => schedules::random_matching(size, draws[0] as u64).unwrap(),
            8 => schedules::ou_equi_dyn(size, draws[0] as u64).unwrap(),
            _ => pairs(size),
        };
        let lost = draws.map(|draw| draw % size);
        let left = schedule.without(&lost).unwrap();
        let mut x = ndarray::Array1::from_iter((0..size).map(|rank| (rank * rank) as f64));
        let living: Vec<_> = (0..size).filter(|rank| !lost.contains(rank)).collect();
        let mean = living.iter().map(|&rank| x[rank]).sum::<f64>() / living.len() as f64;
        lost.iter().for_each(|&rank| x[rank] = 1e30);
        let matrices: Vec<_> = (0..left.period().unwrap_or(1000)).map(|t| left.matrix(t as u64).unwrap()).collect();
        for matrix in matrices.iter().cycle().take(1000) {
            x = matrix.dot(&x);
        }
        prop_assert!(living.iter().all(|&rank| (x[rank] - mean).abs() < 1e-6), "{x} {mean}");
    }
}

#[test]
fn one_peer_stays_one_peer() {
    let left = schedules::one_peer_exponential(16).unwrap().without(&[0, 5]).unwrap();
    assert_eq!(left.period(), Some(4));
    for (rank, t) in (0..16).flat_map(|rank| (0..4).map(move |t| (rank, t))) {
        assert!(left.weights(rank, t).unwrap().sources.len() <= 1);
    }
}
