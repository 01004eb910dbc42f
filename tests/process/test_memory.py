"""Memory does not grow with the number of operations."""

import contextlib
import gc
import weakref

import numpy as np
import psutil
import pytest

import bluefog.numpy as bf
from operands import each_host_library, ring_weights

pytestmark = pytest.mark.ranks(2, transports=("auto", "mpi"))
MIB = 1 << 20


def growth(work, rounds):
    """The bytes by which `rounds` of `work` grow this rank, once a tenth as many have been run."""
    sizes = []
    for count in (rounds // 10, rounds):
        for _ in range(count):
            work()
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


@pytest.mark.thorough
def test_over_30_000_small_operations():
    x, odd, dynamic = np.ones(64), np.ones(3 + bf.rank()), ring_weights()

    def ten_operations():
        bf.neighbor_allreduce(x)
        bf.neighbor_allreduce_(x, **dynamic)
        bf.wait(bf.neighbor_allreduce_nonblocking(x, name="waited"))
        bf.allreduce_nonblocking(x, name="dropped")
        bf.broadcast(x, 0)
        bf.neighbor_allgather(x)
        bf.pair_gossip(x, 1 - bf.rank())
        bf.barrier()
        with contextlib.suppress(bf.MismatchError):
            bf.allreduce(odd)
        with contextlib.suppress(TypeError):
            bf.allreduce(None)

    # Eleven bytes an operation would show.
    assert growth(ten_operations, 3000) < 11 * 30_000


@pytest.mark.thorough
@each_host_library
def test_over_gigabytes_of_results_of_changing_lengths(lib):
    x, rng = lib.tensor(np.ones(MIB // 8)), np.random.default_rng(0)

    def work():
        part = x[: rng.integers(len(x))]
        lib.bf.neighbor_allreduce(part)
        bf.wait(lib.bf.allgather_nonblocking(part))

    assert growth(work, 1000) < 64 * MIB


@each_host_library
def test_a_finished_operation_lets_go_of_its_tensors(lib):
    tensors = [lib.tensor(np.ones(50_000)) for _ in range(2)]
    handle = lib.bf.allreduce_nonblocking(tensors[0])
    tensors += bf.wait(handle), lib.bf.neighbor_allreduce(tensors[1])
    references = list(map(weakref.ref, tensors))
    del tensors
    bf.barrier()
    assert [reference() is None for reference in references] == [True] * 4
