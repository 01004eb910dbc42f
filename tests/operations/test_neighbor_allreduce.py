"""`neighbor_allreduce` against the dense matrix product."""

import networkx as nx
import numpy as np
import pytest

from bluefog.common import topology_util as graphs
from operands import (
    default_matrix,
    each_library,
    each_size,
    mixed,
    nonzero,
    ring_weights,
    samples,
)

pytestmark = [each_library, each_size]


def random_edges(size, salt):
    """Weights on about half of all possible edges, and on no self loop."""
    rng = np.random.default_rng(salt)
    return (
        rng.uniform(-0.5, 0.5, (size, size)) * (rng.random((size, size)) < 0.5) * (1 - np.eye(size))
    )


def test_the_default_is_the_mean_over_the_exponential_graph(lib):
    bf = lib.bf
    for dtype in lib.floats:
        for shape in [(), (1,), (23,), (5, 7), (2, 3, 4, 5), (0,), (3, 0, 2)]:
            x = samples(*shape)
            own = lib.tensor(x[bf.rank()], dtype)
            lib.check(bf.neighbor_allreduce(own), mixed(default_matrix(), x), dtype)
            lib.check(own, x[bf.rank()], dtype, exact=True)


def test_complex_tensors_mix_both_parts(lib):
    x = samples(9) + 1j * samples(9, salt=1)
    for dtype in ("complex64", "complex128"):
        result = lib.bf.neighbor_allreduce(lib.tensor(x[lib.bf.rank()], dtype))
        lib.check(result, mixed(default_matrix(), x), dtype)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_each_static_graph_gives_its_matrix(lib, is_weighted):
    bf, x = lib.bf, samples(11)
    size = bf.size()
    for graph in [
        *(graphs.RingGraph(size, style) for style in range(3)),
        graphs.StarGraph(size, size - 1),
        graphs.MeshGrid2DGraph(size),
        graphs.FullyConnectedGraph(size),
        graphs.SymmetricExponentialGraph(size),
        nx.DiGraph(random_edges(size, 1)),
        nx.DiGraph(random_edges(size, 2) + np.eye(size) / 3),
    ]:
        matrix = nx.to_numpy_array(graph).T
        if not is_weighted:
            matrix = (matrix != 0) | np.eye(size, dtype=bool)
            matrix = matrix / matrix.sum(axis=1, keepdims=True)
        assert bf.set_topology(graph, is_weighted) is True
        lib.check(bf.neighbor_allreduce(lib.tensor(x[bf.rank()])), mixed(matrix, x))


def test_static_weights_may_leave_in_neighbours_out(lib):
    bf = lib.bf
    for salt, length in enumerate([5, 5, 5, 40_000]):
        x, matrix = samples(length), random_edges(bf.size(), salt) * (default_matrix() != 0)
        result = bf.neighbor_allreduce(
            lib.tensor(x[bf.rank()]), self_weight=0.3, src_weights=nonzero(matrix[bf.rank()])
        )
        lib.check(result, mixed(matrix + 0.3 * np.eye(bf.size()), x))


def test_dynamic_weights_multiply_at_both_ends_of_any_edge(lib):
    bf, x = lib.bf, samples(4, 3)
    rank, size = bf.rank(), bf.size()
    for salt in range(8):
        dtype = lib.floats[salt % len(lib.floats)]
        receiving = random_edges(size, salt) + np.diag(np.arange(size) % 2 * 0.25)
        sending = np.random.default_rng(salt).uniform(0.5, 1.5, (size, size)) * (receiving != 0)
        result = bf.neighbor_allreduce(
            lib.tensor(x[rank], dtype),
            self_weight=-0.7,
            src_weights=nonzero(receiving[rank]),
            dst_weights=nonzero(sending[:, rank]),
            enable_topo_check=salt < 4,
        )
        lib.check(result, mixed(receiving * sending - 0.7 * np.eye(size), x), dtype)


def test_either_side_may_be_empty(lib):
    bf, x = lib.bf, samples(6)
    rank, own = bf.rank(), lib.tensor(x[bf.rank()])
    lib.check(
        bf.neighbor_allreduce(own, self_weight=2, src_weights={}, dst_weights=[]), 2 * x[rank]
    )
    if rank == 0:
        sides = {"src_weights": {}, "dst_weights": range(1, bf.size())}
    else:
        sides = {"src_weights": {0: 3}, "dst_weights": {}}
    lib.check(bf.neighbor_allreduce(own, self_weight=1, **sides), x[rank] + 3 * x[0] * (rank > 0))


def test_ranks_and_weights_may_be_any_kind_of_number(lib):
    bf, x = lib.bf, samples(6)
    rank = bf.rank()
    source, target = (rank - 1) % bf.size(), (rank + 1) % bf.size()
    for own, weight, key, destinations in [
        (1, 2, source, (target,)),
        (np.float32(1), np.int64(2), np.int32(source), np.array([target])),
        (np.array(1.0), lib.tensor(2), np.uint8(source), lib.tensor([target], "int64")),
        (1.0, np.float16(4), source, {np.int64(target): np.float64(0.5)}),
    ]:
        result = bf.neighbor_allreduce(
            lib.tensor(x[rank]),
            self_weight=own,
            src_weights={key: weight},
            dst_weights=destinations,
        )
        lib.check(result, x[rank] + 2 * x[source], exact=True)


def test_all_four_forms_give_the_same(lib):
    bf, x = lib.bf, samples(3, 4)
    for weights, expected in [
        ({}, mixed(default_matrix(), x)),
        (ring_weights(), (x[bf.rank()] + x[bf.rank() - 1]) / 2),
    ]:
        kept, first, second = (lib.tensor(x[bf.rank()]) for _ in range(3))
        copy = bf.synchronize(bf.neighbor_allreduce_nonblocking(kept, **weights))
        assert bf.neighbor_allreduce_(first, **weights) is first
        assert bf.wait(bf.neighbor_allreduce_nonblocking_(second, **weights)) is second
        for result in (copy, first, second):
            lib.check(result, expected)
        lib.check(kept, x[bf.rank()], exact=True)


def test_one_peer_rounds_follow_the_generator_to_consensus(lib):
    bf, x = lib.bf, samples(4)
    size, own, mean = bf.size(), lib.tensor(x[bf.rank()]), x.mean(0)
    shifts = [shift for shift in (1, 2, 4) if shift < size]
    rounds = graphs.GetDynamicOnePeerSendRecvRanks(bf.load_topology(), bf.rank())
    for shift, (targets, sources) in zip(shifts * 60, rounds, strict=False):
        weights = dict.fromkeys(sources, 0.5)
        own = bf.neighbor_allreduce(own, self_weight=0.5, src_weights=weights, dst_weights=targets)
        x = (x + np.roll(x, shift, axis=0)) / 2
        lib.check(own, x[bf.rank()])
    lib.check(own, mean)


def test_float64_keeps_float64_weights(lib):
    weight, keywords = 1 + 2.0**-40, ring_weights()
    (source,), (target,) = keywords["src_weights"], keywords["dst_weights"]
    result = lib.bf.neighbor_allreduce(
        lib.tensor([1]),
        self_weight=weight,
        src_weights={source: weight},
        dst_weights={target: weight},
    )
    lib.check(result, [2 + 3 * 2.0**-40], exact=True)


def test_equal_weights_sum_first_and_scale_once(lib):
    bf = lib.bf
    bf.set_topology(graphs.FullyConnectedGraph(bf.size()))
    powers = 2.0 ** np.arange(-10, 11)
    for dtype in lib.floats:
        lib.check(bf.neighbor_allreduce(lib.tensor(powers, dtype)), powers, dtype, exact=True)
    x = samples(500).astype("float32")
    expected = x.sum(0) * np.float32(1 / bf.size())
    lib.check(bf.neighbor_allreduce(lib.tensor(x[bf.rank()], "float32")), expected, "float32", True)


def test_16_bit_floats_accumulate_in_float32(lib):
    bf = lib.bf
    rank, size = bf.rank(), bf.size()
    bf.set_topology(graphs.FullyConnectedGraph(size))
    large = [60_000.0] * 40  # Two of them overflow float16.
    lib.check(bf.neighbor_allreduce(lib.tensor(large, "float16")), large, "float16", exact=True)
    for dtype in lib.floats[2:]:
        # Added one by one in 16 bits, the ones would be lost.
        terms = np.array([4096, 1, -4096, 1, 1][:size])
        result = bf.neighbor_allreduce(
            lib.tensor([terms[rank]] * 40, dtype),
            self_weight=1,
            src_weights=dict.fromkeys(bf.in_neighbor_ranks(), 1),
        )
        lib.check(result, [size - 2 if size > 2 else 4096] * 40, dtype, exact=True)


def test_infinities_and_nans_reach_exactly_the_out_neighbours(lib):
    bf, x = lib.bf, samples(3)
    x[0] = np.inf, -np.inf, np.nan
    for dtype in lib.floats:
        result = bf.neighbor_allreduce(lib.tensor(x[bf.rank()], dtype), **ring_weights())
        lib.check(result, (x[bf.rank()] + x[bf.rank() - 1]) / 2, dtype)
