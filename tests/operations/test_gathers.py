"""`allgather` and `neighbor_allgather`."""

import numpy as np
import pytest

from operands import INTEGERS, each_library, each_size, samples

pytestmark = [each_library, each_size]


def ragged(rows, *row):
    """Every rank's input, with `rows(rank)` rows."""
    x = samples(max(map(rows, range(5))), *row)
    return [part[: rows(rank)] for rank, part in enumerate(x)]


def joined(parts, ranks):
    return np.concatenate([parts[0][:0], *(parts[rank] for rank in ranks)])


def test_gathers_move_any_dtype(lib):
    bf = lib.bf
    for dtype in (*lib.floats, *INTEGERS, "bool", "complex64"):
        x = abs(samples(2, 3)) * 16 % (2 if dtype == "bool" else 32)
        own = lib.tensor(x[bf.rank()], dtype)
        lib.check(bf.allgather(own), joined(x, range(bf.size())), dtype, exact=True)
        lib.check(bf.neighbor_allgather(own), joined(x, bf.in_neighbor_ranks()), dtype, exact=True)
        lib.check(own, x[bf.rank()], dtype, exact=True)


@pytest.mark.parametrize("row", [(), (2, 3), (0,), (9_000,)], ids=str)
def test_first_dimensions_may_differ_or_be_zero(lib, row):
    bf = lib.bf
    for rows in (lambda rank: rank + 1, lambda rank: rank % 2 * 3, lambda rank: 0):
        parts = ragged(rows, *row)
        own = lib.tensor(parts[bf.rank()])
        handles = bf.allgather_nonblocking(own), bf.neighbor_allgather_nonblocking(own, name="n")
        lib.check(bf.wait(handles[1]), joined(parts, bf.in_neighbor_ranks()), exact=True)
        lib.check(bf.wait(handles[0]), joined(parts, range(bf.size())), exact=True)


def test_a_scalar_is_one_row(lib):
    bf = lib.bf
    lib.check(bf.allgather(lib.tensor(bf.rank())), range(bf.size()))
    lib.check(bf.neighbor_allgather(lib.tensor(bf.rank())), bf.in_neighbor_ranks())


def test_neighbours_follow_the_static_graph(lib):
    bf, parts = lib.bf, ragged(lambda rank: rank + 1, 2)
    bf.set_topology(bf.StarGraph(bf.size()))
    expected = joined(parts, range(1, bf.size()) if bf.rank() == 0 else [0])
    lib.check(bf.neighbor_allgather(lib.tensor(parts[bf.rank()])), expected, exact=True)


def test_the_result_is_in_the_order_of_src_ranks(lib):
    bf, parts = lib.bf, ragged(lambda rank: rank + 1, 2)
    rank, size = bf.rank(), bf.size()
    for salt in range(6):
        rng = np.random.default_rng(salt)
        receives = rng.random((size, size)) < salt / 5  # From no edges to all, self loops too.
        sources = rng.permutation(np.flatnonzero(receives[rank]))
        destinations = tuple(np.flatnonzero(receives[:, rank]))
        result = bf.neighbor_allgather(
            lib.tensor(parts[rank]), src_ranks=sources, dst_ranks=destinations
        )
        lib.check(result, joined(parts, sources), exact=True)
