//! Graphs: their weights, their canonical form and what they reject.

use bluefog_topology::graphs::{self, RingDirection};
use bluefog_topology::limits::MAX_SIZE;
use bluefog_topology::{Edge, Error, Graph};
use ndarray::{Axis, array};
use proptest::collection::vec;
use proptest::prelude::*;

fn named_graphs(size: usize) -> Vec<Graph> {
    let graphs = [
        graphs::ring(size, RingDirection::Both),
        graphs::ring(size, RingDirection::Left),
        graphs::ring(size, RingDirection::Right),
        graphs::exponential(size, 2),
        graphs::exponential(size, 3),
        graphs::symmetric_exponential(size, 4),
        graphs::fully_connected(size),
        graphs::star(size, size / 2),
        graphs::mesh_grid(size, None),
    ];
    graphs.into_iter().map(Result::unwrap).collect()
}

fn distances(graph: Graph) -> Vec<usize> {
    graph.shifts().unwrap().iter().map(|&(shift, _)| shift).collect()
}

#[test]
fn named_graphs_are_doubly_stochastic() {
    for graph in (1..=40).flat_map(named_graphs) {
        let matrix = graph.matrix().unwrap();
        assert!(matrix.iter().all(|&weight| weight >= 0.0), "{graph:?}");
        for axis in [Axis(0), Axis(1)] {
            assert!(matrix.sum_axis(axis).iter().all(|sum| (sum - 1.0).abs() < 1e-12), "{graph:?}");
        }
    }
}

#[test]
fn a_graph_rebuilt_from_its_edges_is_equal_and_as_compact() {
    for graph in (1..=20).flat_map(named_graphs) {
        let rebuilt = Graph::from_edges(graph.size(), graph.edges().unwrap()).unwrap();
        assert_eq!(rebuilt, graph);
        assert_eq!(rebuilt.shifts(), graph.shifts());
    }
}

#[test]
fn exponential_graphs_reach_the_powers_of_their_base() {
    assert_eq!(distances(graphs::exponential(243, 3).unwrap()), [0, 1, 3, 9, 27, 81]);
    assert_eq!(distances(graphs::exponential(244, 3).unwrap()), [0, 1, 3, 9, 27, 81, 243]);
    assert_eq!(distances(graphs::exponential(9, usize::MAX).unwrap()), [0, 1]);
    assert_eq!(distances(graphs::symmetric_exponential(7, 4).unwrap()), [0, 1, 6]);
    assert_eq!(distances(graphs::symmetric_exponential(8, 4).unwrap()), [0, 1, 4, 7]);
}

#[test]
fn a_ring_of_two_counts_its_one_neighbour_once() {
    let matrix = graphs::ring(2, RingDirection::Both).unwrap().matrix().unwrap();
    assert_eq!(matrix, array![[0.5, 0.5], [0.5, 0.5]]);
}

#[test]
fn the_default_grid_is_the_squarest() {
    for (size, shape) in [(12, (3, 4)), (16, (4, 4)), (7, (1, 7))] {
        assert_eq!(graphs::mesh_grid(size, None), graphs::mesh_grid(size, Some(shape)));
    }
    assert_ne!(graphs::mesh_grid(12, None), graphs::mesh_grid(12, Some((4, 3))));
}

#[test]
fn bad_arguments_are_named() {
    assert_eq!(graphs::ring(0, RingDirection::Left), Err(Error::Size(0)));
    assert_eq!(graphs::symmetric_exponential(usize::MAX, 2), Err(Error::Size(usize::MAX)));
    assert_eq!(graphs::exponential(8, 1), Err(Error::Base(1)));
    assert_eq!(graphs::star(4, 4), Err(Error::Rank { rank: 4, size: 4 }));
    assert_eq!(Graph::from_edges(2, [(0, 2, 1.0)]), Err(Error::Rank { rank: 2, size: 2 }));
    let (rows, columns) = (usize::MAX, 2);
    assert_eq!(
        graphs::mesh_grid(6, Some((rows, columns))),
        Err(Error::Shape { rows, columns, size: 6 })
    );
    assert_eq!(
        Graph::from_edges(2, [(1, 0, f64::MAX), (1, 0, f64::MAX)]),
        Err(Error::Weight { sender: 1, receiver: 0, weight: f64::INFINITY })
    );
}

#[test]
fn what_cannot_fit_is_refused_before_it_is_allocated() {
    let ring = graphs::ring(MAX_SIZE, RingDirection::Both).unwrap();
    assert_eq!(ring.matrix(), Err(Error::MatrixTooLarge(MAX_SIZE)));
    let errors = [
        ring.edges().err(),
        graphs::fully_connected(MAX_SIZE).err(),
        graphs::star(MAX_SIZE, 0).err(),
        graphs::mesh_grid(MAX_SIZE, None).err(),
        Graph::from_edges(MAX_SIZE, []).err(),
    ];
    for error in errors {
        assert!(matches!(error, Some(Error::TooManyEdges { size: MAX_SIZE, .. })), "{error:?}");
    }
}

/// Weights are small integers, so that sums are exact in any order.
fn size_and_edges() -> impl Strategy<Value = (usize, Vec<Edge>)> {
    let edge = |size| (0..size, 0..size, (-2..3).prop_map(f64::from));
    (1..7_usize).prop_flat_map(move |size| (Just(size), vec(edge(size), 0..25)))
}

proptest! {
    #[test]
    fn matrix_and_weights_hold_the_edges_given((size, edges) in size_and_edges()) {
        let mut expected = ndarray::Array2::<f64>::zeros((size, size));
        for &(sender, receiver, weight) in &edges {
            expected[[receiver, sender]] += weight;
        }
        let graph = Graph::from_edges(size, edges.clone())?;
        prop_assert_eq!(&graph.matrix()?, &expected);
        let linked = |a, b| a != b && edges.iter().any(|edge| (edge.0, edge.1) == (a, b));
        for rank in 0..size {
            let sources = (0..size).filter(|&j| linked(j, rank)).map(|j| (j, expected[[rank, j]]));
            let destinations = (0..size).filter(|&j| linked(rank, j)).map(|j| (j, expected[[j, rank]]));
            let weights = graph.weights(rank)?;
            prop_assert_eq!(weights.self_weight, expected[[rank, rank]]);
            prop_assert_eq!(weights.sources, sources.collect::<Vec<_>>());
            prop_assert_eq!(weights.destinations, destinations.collect::<Vec<_>>());
        }
    }

    #[test]
    fn the_order_of_edges_does_not_matter((size, edges) in size_and_edges()) {
        let reversed = Graph::from_edges(size, edges.iter().rev().copied())?;
        prop_assert_eq!(Graph::from_edges(size, edges)?, reversed);
    }

    #[test]
    fn uniform_weights_take_the_plain_mean((size, edges) in size_and_edges()) {
        let graph = Graph::from_edges(size, edges)?;
        let uniform = graph.with_uniform_weights()?;
        for rank in 0..size {
            let sources = graph.weights(rank)?.sources;
            let share = 1.0 / (sources.len() + 1) as f64;
            let expected: Vec<_> = sources.iter().map(|&(source, _)| (source, share)).collect();
            let weights = uniform.weights(rank)?;
            prop_assert_eq!((weights.self_weight, weights.sources), (share, expected));
        }
    }
}
