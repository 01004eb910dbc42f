"""`allreduce`, `broadcast` and `barrier`."""

import time

import numpy as np
import pytest

from operands import INTEGERS, NUMPY, each_library, each_size, samples

pytestmark = each_size
SHAPES = [(), (1,), (5, 7), (0,), (2, 0), (20_001,)]


@each_library
def test_allreduce_gives_the_mean_or_the_sum(lib):
    bf = lib.bf
    for dtype in (*lib.floats, "complex64"):
        for shape in SHAPES:
            x = samples(*shape) * (1 + 1j if dtype == "complex64" else 1)
            own = lib.tensor(x[bf.rank()], dtype)
            lib.check(bf.allreduce(own), x.mean(0), dtype)
            lib.check(bf.allreduce(own, False), x.sum(0), dtype, exact=True)
            lib.check(own, x[bf.rank()], dtype, exact=True)


@each_library
def test_integers_are_summed_exactly(lib):
    bf = lib.bf
    for dtype in INTEGERS:
        limits = np.iinfo(dtype)
        for length in (7, 70_000):
            shape = (bf.size(), length)
            x = np.random.default_rng(0).integers(limits.min // 8, limits.max // 8, shape)
            lib.check(bf.allreduce(lib.tensor(x[bf.rank()], dtype), average=False), x.sum(0), dtype)


@each_library
def test_every_rank_gets_the_same_bits_at_any_length(lib):
    bf = lib.bf
    x = np.random.default_rng(bf.rank()).standard_normal(50_000) * 10.0 ** (bf.rank() % 3)
    for dtype in lib.floats:
        short, long = (lib.describe(bf.allreduce(lib.tensor(y, dtype)))[1] for y in (x[:99], x))
        assert len(set(bf.allgather_object(long.tobytes()))) == 1
        assert short.tobytes() == long[:99].tobytes()


@each_library
def test_broadcast_gives_the_tensor_of_any_root_in_any_dtype(lib):
    bf = lib.bf
    for salt, dtype in enumerate((*lib.floats, *INTEGERS, "bool", "complex128")):
        for turn, shape in enumerate(SHAPES):
            x, root = abs(samples(*shape)) * 16 % (2 if dtype == "bool" else 32), salt + turn
            own, root = lib.tensor(x[bf.rank()], dtype), root % bf.size()
            lib.check(bf.broadcast(own, root_rank=np.int64(root)), x[root], dtype, exact=True)
            lib.check(own, x[bf.rank()], dtype, exact=True)


@each_library
@pytest.mark.parametrize("length", [6, 30_000])
def test_in_place_and_nonblocking_forms(lib, length):
    bf, x = lib.bf, samples(length)
    last = bf.size() - 1
    for name, arguments, expected in [
        ("allreduce", (), x.mean(0)),
        ("allreduce", (False, False, "named"), x.sum(0)),
        ("broadcast", (last, "named"), x[last]),
    ]:
        kept, first, second = (lib.tensor(x[bf.rank()]) for _ in range(3))
        copy = bf.wait(getattr(bf, f"{name}_nonblocking")(kept, *arguments))
        assert getattr(bf, f"{name}_")(first, *arguments) is first
        assert bf.wait(getattr(bf, f"{name}_nonblocking_")(second, *arguments)) is second
        for result in (copy, first, second):
            lib.check(result, expected)
        lib.check(kept, x[bf.rank()], exact=True)


def test_no_rank_leaves_a_barrier_before_the_last_arrives(tmp_path):
    bf = NUMPY.bf
    for late in range(bf.size()):
        if bf.rank() == late:
            time.sleep(0.02)
            (tmp_path / str(late)).touch()
        assert bf.barrier() is None
        assert (tmp_path / str(late)).exists()
