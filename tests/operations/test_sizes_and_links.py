"""Lengths at which the links and the operations change their ways."""

import numpy as np
import pytest

import bluefog.numpy as bf
from operands import (
    NUMPY,
    assert_the_next_calls_work,
    default_matrix,
    each_library,
    each_link,
    mixed,
    samples,
)

KIB = 1024
#: Bytes: what fits beside a header, rides with an offer, fills one chunk or a window of either
#: link, and gets recycled memory.
BOUNDARIES = [512, *(size * KIB for size in (16, 60, 64, 120, 128, 768, 1024, 1920))]


@pytest.mark.ranks(2, thorough=(3, 5), transports=("auto", "mpi"))
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_lengths_around_each_boundary(dtype):
    rank, size, item = bf.rank(), bf.size(), np.dtype(dtype).itemsize
    # Collectives change at a total of 64 KiB, and send shards.
    edges = [*BOUNDARIES, 64 * KIB // size, 60 * KIB * size, 64 * KIB * size]
    stacked = samples(max(edges) // item + 1).astype(dtype)
    # Sums of these are exact.
    sources = dict.fromkeys(bf.in_neighbor_ranks(), 2)
    gossip = (2 * stacked[list(sources)].sum(0, "float32") - stacked[rank]).astype(dtype)
    total = stacked.sum(0, "float32").astype(dtype)
    for length in (edge // item + step for edge in edges for step in (-1, 0, 1)):
        x, root = stacked[:, :length], length % size
        for result, expected in [
            (bf.neighbor_allreduce(x[rank], self_weight=-1, src_weights=sources), gossip),
            (bf.neighbor_allreduce_(x[rank].copy(), self_weight=-1, src_weights=sources), gossip),
            (bf.allreduce(x[rank], average=False), total),
            (bf.allreduce_(x[rank].copy(), average=False), total),
            (bf.broadcast_(x[rank].copy(), root), x[root]),
        ]:
            assert np.array_equal(result.view("u1"), expected[:length].view("u1")), length
        assert bf.allgather(x[rank]).tobytes() == x.tobytes(), length
        assert bf.neighbor_allgather(x[rank]).tobytes() == x[list(sources)].tobytes(), length


@each_link
@each_library
def test_tensors_of_many_windows(lib):
    x = samples(1000, 1001)
    own = lib.tensor(x[bf.rank()], "float32")
    lib.check(lib.bf.allreduce(own), x.mean(0), "float32")
    lib.check(lib.bf.broadcast(own, 1), x[1], "float32", exact=True)
    lib.check(lib.bf.neighbor_allreduce_(own), mixed(default_matrix(), x), "float32")


@pytest.mark.ranks(2, thorough=(3,), transports=("auto", "mpi"))
@each_library
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_that_bypass_the_cache_have_the_same_bits(lib, dtype):
    """A large one does, and so do those that queue behind another. One in place does not."""
    lengths = [(4 << 20) + 1, *(70_001 + 50_000 * i for i in range(8))]
    values = samples(70_001)[bf.rank()]
    inputs = [lib.tensor(np.resize(values, length), dtype) for length in lengths]
    results = list(map(bf.wait, list(map(lib.bf.neighbor_allreduce_nonblocking, inputs))))
    results.append(lib.bf.neighbor_allreduce(inputs[0]))
    in_place = list(map(lib.bf.neighbor_allreduce_, inputs))
    for result, expected in zip(results, [*in_place, in_place[0]], strict=True):
        assert np.array_equal(lib.describe(result)[1], lib.describe(expected)[1])


@pytest.mark.ranks(3, 5, transports=("auto", "mpi"))
def test_sums_run_in_order_of_rank_whoever_comes_first():
    """So the bits are the same on every link and in every run."""
    x = np.random.default_rng(0).standard_normal((bf.size(), 20_000))
    bf.set_topology(bf.FullyConnectedGraph(bf.size()))
    expected, first = sum(x) * (1 / bf.size()), bf.neighbor_allreduce(x[bf.rank()])
    for late in range(bf.size()):
        if bf.rank() == late:
            bf.barrier()
        gossip = bf.neighbor_allreduce_nonblocking(x[bf.rank()], name="gossip")
        mean = bf.allreduce_nonblocking(x[bf.rank()], name="mean")
        if bf.rank() != late:
            bf.barrier()
        NUMPY.check(bf.wait(mean), expected, exact=True)
        NUMPY.check(bf.wait(gossip), first, exact=True)


@pytest.mark.slow
@pytest.mark.ranks(2, transports=("auto", "mpi"))
@each_library
def test_tensors_above_2_gib(lib):
    rank, period = bf.rank(), np.arange(1021, dtype="float32")
    rows = (2 << 30) // period.nbytes + 9

    def check(result, expected):
        values = lib.describe(result)[1]
        assert values.shape == (rows, len(period))
        for extreme in (values.min(0), values.max(0)):
            np.testing.assert_array_equal(extreme, expected)

    own = lib.tensor(period[None] + 4 * rank, "float32")
    own = own.repeat(rows, 1) if lib.name == "torch" else own.repeat(rows, 0)
    check(lib.bf.neighbor_allreduce(own), period + 2)
    check(lib.bf.broadcast(own, 1), period + 4)
    check(lib.bf.allgather(own[: 0 if rank else rows]), period)
    check(lib.bf.allreduce_(own, average=False), 2 * period + 4)
    assert_the_next_calls_work()
