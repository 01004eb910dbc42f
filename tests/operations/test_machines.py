"""Operations over machines, which at 3 and 5 ranks hold different numbers of ranks."""

import contextlib

import networkx as nx
import numpy as np
import pytest

import bluefog.numpy as bf
from bluefog.common.util import env
from operands import (
    NUMPY,
    TWO_PER_MACHINE,
    assert_the_next_calls_work,
    each_library,
    nonzero,
    raises,
    samples,
)

in_twos = pytest.mark.ranks(1, 2, 3, 5, env=TWO_PER_MACHINE)


def machine_means(x, per_machine=2):
    return np.stack(
        [x[first : first + per_machine].mean(0) for first in range(0, len(x), per_machine)]
    )


@pytest.mark.ranks(1, 2, 3, 5)
def test_one_host_is_one_machine():
    assert (bf.machine_size(), bf.machine_rank(), bf.is_homogeneous()) == (1, 0, True)
    assert (bf.local_size(), bf.local_rank()) == (bf.size(), bf.rank())
    x = samples(4)
    bf.set_machine_topology(bf.RingGraph(1))
    NUMPY.check(bf.hierarchical_neighbor_allreduce(x[bf.rank()]), x.mean(0))
    NUMPY.check(bf.allreduce(x[bf.rank()], is_hierarchical_local=True), x.mean(0))


@in_twos
def test_consecutive_ranks_count_as_a_machine():
    rank, size = bf.rank(), bf.size()
    assert (bf.machine_rank(), bf.local_rank()) == divmod(rank, 2)
    assert bf.machine_size() == (size + 1) // 2
    assert bf.local_size() == (1 if rank == size - 1 and size % 2 else 2)
    assert bf.is_homogeneous() is (size <= 2)


@in_twos
def test_the_graph_between_machines():
    count, own = bf.machine_size(), bf.machine_rank()
    assert bf.load_machine_topology() is None
    assert bf.in_neighbor_machine_ranks() == bf.out_neighbor_machine_ranks() == []
    assert bf.is_machine_topo_weighted() is False
    ring = bf.RingGraph(count, connect_style=2)
    assert bf.set_machine_topology(ring, is_weighted="yes") is True
    for bad, phrase in [(bf.RingGraph(count + 1), f"{count} machines"), ([[1]], "list")]:
        with raises(TypeError, phrase):
            bf.set_machine_topology(bad)
    assert bf.IsTopologyEquivalent(bf.load_machine_topology(), ring)
    assert bf.is_machine_topo_weighted() is True
    assert bf.in_neighbor_machine_ranks() == sorted({(own - 1) % count} - {own})
    assert bf.out_neighbor_machine_ranks() == sorted({(own + 1) % count} - {own})
    assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(bf.size()))


@in_twos
@each_library
def test_local_allreduce_stays_inside_the_machine(lib):
    first = bf.machine_rank() * 2
    for length in (3, 30_000):
        x = samples(length + first)  # Machines need not agree on the shape.
        own, members = lib.tensor(x[bf.rank()]), x[first : first + 2]
        lib.check(lib.bf.allreduce(own, is_hierarchical_local=True), members.mean(0))
        assert lib.bf.allreduce_(own, average=False, is_hierarchical_local=True) is own
        lib.check(own, members.sum(0))
    assert_the_next_calls_work()


@in_twos
@each_library
def test_hierarchical_gossip_mixes_the_machines_means(lib):
    star = bf.StarGraph(bf.machine_size())
    weighted = nx.to_numpy_array(star).T[bf.machine_rank()]
    for is_weighted, row in [(True, weighted), (False, (weighted > 0) / (weighted > 0).sum())]:
        bf.set_machine_topology(star, is_weighted)
        for dtype in lib.floats:
            for shape in [(), (0,), (3, 4), (40_000,)]:
                x = samples(*shape)
                own = lib.tensor(x[bf.rank()], dtype)
                result = lib.bf.hierarchical_neighbor_allreduce(own)
                lib.check(result, np.tensordot(row, machine_means(x), 1), dtype)
                lib.check(own, x[bf.rank()], dtype, exact=True)


@in_twos
@each_library
def test_static_weights_may_leave_machines_out(lib):
    x, own = samples(5), bf.machine_rank()
    bf.set_machine_topology(bf.FullyConnectedGraph(bf.machine_size()))
    sources = bf.in_neighbor_machine_ranks()[:1]
    handle = lib.bf.hierarchical_neighbor_allreduce_nonblocking(
        lib.tensor(x[bf.rank()]), self_weight=0.1, src_machine_weights=dict.fromkeys(sources, 2)
    )
    lib.check(bf.wait(handle), 0.1 * machine_means(x)[own] + 2 * machine_means(x)[sources].sum(0))


@pytest.mark.parametrize("per_machine", [1, 2, 3])
@pytest.mark.ranks(3, 5, transports=("auto", "mpi"))
def test_dynamic_weights_need_no_machine_topology(per_machine):
    bf.shutdown()
    with env(BLUEFOG_NODES_PER_MACHINE=per_machine):
        bf.init()
    count, own = bf.machine_size(), bf.machine_rank()
    for salt, length in enumerate([1, 7, 7, 50_000]):
        rng, x = np.random.default_rng(salt), samples(length)
        receiving, sending = rng.random((2, count, count)) * (rng.random((count, count)) < 0.6)
        result = bf.hierarchical_neighbor_allreduce(
            x[bf.rank()],
            self_weight=0.2,
            src_machine_weights=nonzero(receiving[own]),
            dst_machine_weights=nonzero(sending[:, own]),
        )
        matrix = receiving * sending + 0.2 * np.eye(count)
        NUMPY.check(result, matrix[own] @ machine_means(x, per_machine))
        assert result.tobytes() == bf.allgather_object(result.tobytes())[own * per_machine]


@in_twos
def test_bad_hierarchical_calls_name_their_cause():
    x, count = np.ones(3), bf.machine_size()
    for keywords in [{}, {"self_weight": 1, "src_machine_weights": {}}]:
        with raises(RuntimeError, "set_machine_topology"):
            bf.hierarchical_neighbor_allreduce(x, **keywords)
    bf.set_machine_topology(bf.RingGraph(count))
    with raises(ValueError, "self_weight and src_machine_weights go together"):
        bf.hierarchical_neighbor_allreduce(x, self_weight=1)
    with raises(ValueError, "dst_machine_weights", f"machine {count} is out of range"):
        bf.hierarchical_neighbor_allreduce(
            x, self_weight=1, src_machine_weights={}, dst_machine_weights=[count]
        )
    with raises(ValueError, "self_weight is NaN"):
        bf.hierarchical_neighbor_allreduce(x, self_weight=np.nan, src_machine_weights={})
    with raises(ValueError, "int64"):
        bf.hierarchical_neighbor_allreduce(x.astype("int64"))
    assert_the_next_calls_work()


@pytest.mark.ranks(3, 5, env=TWO_PER_MACHINE)
@pytest.mark.parametrize("odd", [(1,), (0, 1), (2,)], ids=["member", "machine", "leader"])
def test_a_wrong_shape_reaches_every_rank_that_depends_on_it(odd):
    bf.set_machine_topology(bf.FullyConnectedGraph(bf.machine_size()))
    with raises(bf.MismatchError, "hierarchical_neighbor_allreduce", "shape [4]", "shape [3]"):
        bf.hierarchical_neighbor_allreduce(np.ones(4 if bf.rank() in odd else 3))
    assert_the_next_calls_work()


@pytest.mark.ranks(3, 5, env=TWO_PER_MACHINE)
def test_an_edge_that_one_machine_lists_fails_all_its_ranks():
    keywords = {"self_weight": 1, "dst_machine_weights": []}
    if bf.machine_rank() == 0:
        with raises(bf.MismatchError, "rank 0 receives from rank 2", "does not send"):
            bf.hierarchical_neighbor_allreduce(np.ones(3), src_machine_weights={1: 1}, **keywords)
    else:
        # The other end raises too, if the header finds it still in the call.
        with contextlib.suppress(bf.MismatchError):
            bf.hierarchical_neighbor_allreduce(np.ones(3), src_machine_weights={}, **keywords)
    assert_the_next_calls_work()
