"""`set_topology`, and what reports on it."""

import networkx as nx
import numpy as np
import pytest

import bluefog.numpy as bf
from bluefog import topology
from operands import NUMPY, default_matrix, each_size, mixed, raises, samples

pytestmark = each_size


def assert_in_force(matrix):
    """The neighbour lists and a mix follow `matrix`, whose row is the receiver."""
    rank, x = bf.rank(), samples(4)
    assert bf.in_neighbor_ranks() == [j for j in np.flatnonzero(matrix[rank]) if j != rank]
    assert bf.out_neighbor_ranks() == [j for j in np.flatnonzero(matrix[:, rank]) if j != rank]
    NUMPY.check(bf.neighbor_allreduce(x[rank]), mixed(matrix, x))


def plain_mean(matrix):
    edges = (matrix != 0) | np.eye(len(matrix), dtype=bool)
    return edges / edges.sum(axis=1, keepdims=True)


def lopsided():
    """A matrix in which lower ranks send to higher ones, and all weights differ."""
    size = bf.size()
    return np.tril(np.arange(1, size * size + 1).reshape(size, size)) / size**3


def test_the_default_is_the_exponential_graph():
    for reset in (lambda: True, bf.set_topology, lambda: bf.set_topology(None)):
        assert reset() is True
        assert isinstance(bf.load_topology(), nx.DiGraph)
        assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(bf.size()))
        assert bf.is_topo_weighted() is False
        assert_in_force(default_matrix())
        bf.set_topology(nx.DiGraph(lopsided().T), True)


def test_the_same_graph_takes_effect_with_another_is_weighted():
    graph = nx.DiGraph(lopsided().T)
    for is_weighted in (False, True, 0, "yes", None, np.float32(2)):
        assert bf.set_topology(graph, is_weighted) is True
        assert bf.is_topo_weighted() is bool(is_weighted)
        assert bf.IsTopologyEquivalent(bf.load_topology(), graph)
        assert_in_force(lopsided() if is_weighted else plain_mean(lopsided()))


def test_an_undirected_graph_sends_both_ways():
    matrix = lopsided() + lopsided().T
    bf.set_topology(nx.Graph(matrix), is_weighted=True)
    assert isinstance(bf.load_topology(), nx.DiGraph)
    assert_in_force(matrix)
    path = nx.path_graph(bf.size())  # No weights, and no self loops.
    bf.set_topology(path)
    assert_in_force(plain_mean(nx.to_numpy_array(path)))


def test_the_order_of_insertion_never_matters():
    rng, matrix, graph = np.random.default_rng(bf.rank()), lopsided(), nx.DiGraph()
    graph.add_nodes_from(rng.permutation(bf.size())[::-1])
    for receiver, sender in rng.permutation(np.argwhere(matrix)):
        graph.add_edge(sender, receiver, weight=matrix[receiver, sender])
    bf.set_topology(graph, is_weighted=True)
    assert_in_force(matrix)
    np.testing.assert_array_equal(nx.to_numpy_array(bf.load_topology()).T, matrix)


def test_changing_what_was_given_or_returned_changes_nothing():
    graph = nx.DiGraph(lopsided().T)
    bf.set_topology(graph, is_weighted=True)
    graph.clear_edges()
    bf.in_neighbor_ranks().clear()
    bf.out_neighbor_ranks().clear()
    assert_in_force(lopsided())
    np.testing.assert_array_equal(nx.to_numpy_array(bf.load_topology()).T, lopsided())


def test_a_static_schedule_is_a_graph():
    ring = topology.ring(bf.size())
    bf.set_topology(ring, is_weighted=True)
    assert_in_force(ring.matrix(0))


def test_the_call_is_local():
    if bf.rank() == 0:
        for _ in range(3):
            bf.set_topology(bf.StarGraph(bf.size()))
        bf.set_topology()
    assert_in_force(default_matrix())


def test_a_bad_graph_is_refused_and_changes_nothing():
    size = bf.size()
    for bad, phrase in [
        (np.eye(size), "ndarray"),
        ("ring", "str"),
        (bf.RingGraph, "function"),
        (nx.MultiDiGraph(bf.RingGraph(size)), "MultiDiGraph"),
        (nx.DiGraph(), "no nodes"),
        (bf.RingGraph(size + 1), f"{size + 1} nodes, but the job has {size} ranks"),
        (nx.path_graph(range(1, size + 1)), f"one is {size}"),
        (nx.path_graph("abcde"[:size]), "'a'"),
        (topology.one_peer_exponential(8), "changes each round"),
    ]:
        with raises(TypeError, phrase):
            bf.set_topology(bad, is_weighted=True)
    graph = bf.RingGraph(size)
    graph.edges[0, 0]["weight"] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        bf.set_topology(graph, is_weighted=True)
    assert bf.is_topo_weighted() is False
    assert_in_force(default_matrix())


def test_a_repeated_init_only_sets_the_topology():
    x = samples(2)
    handle = bf.allreduce_nonblocking(x[bf.rank()])
    bf.init(lambda size: nx.DiGraph(lopsided().T[:size]), is_weighted=True)
    assert_in_force(lopsided())
    for _ in range(bf.rank() + 1):
        bf.init()
    assert_in_force(default_matrix())
    NUMPY.check(bf.wait(handle), x.mean(0))
