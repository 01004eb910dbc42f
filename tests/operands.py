"""Inputs and checks for tests that run on every rank, with either tensor library."""

import importlib
import time
from contextlib import contextmanager

import gpus
import numpy as np
import pytest

import bluefog.numpy as bf

#: The largest error of one mix of a few samples.
TOLERANCE = {
    "float64": 1e-14,
    "complex128": 1e-14,
    "float32": 4e-6,
    "complex64": 4e-6,
    "float16": 1e-2,
    "bfloat16": 7e-2,
}
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
TWO_PER_MACHINE = {"BLUEFOG_NODES_PER_MACHINE": 2}


class Numpy:
    name = "numpy"
    floats = ("float64", "float32", "float16")

    @property
    def bf(self):
        return importlib.import_module(f"bluefog.{self.name}")

    def tensor(self, values, dtype="float64"):
        return np.array(values).astype(dtype)

    def describe(self, tensor):
        """The name of its dtype, and its values."""
        assert type(tensor) is np.ndarray
        return tensor.dtype.name, tensor

    def check(self, tensor, expected, dtype="float64", exact=False):
        found, values = self.describe(tensor)
        assert (found, values.shape) == (dtype, np.shape(expected)), (found, values.shape)
        if exact or dtype not in TOLERANCE:
            np.testing.assert_array_equal(values, expected)
        else:
            np.testing.assert_allclose(values, expected, rtol=0, atol=TOLERANCE[dtype])


class Torch(Numpy):
    name = "torch"
    floats = (*Numpy.floats, "bfloat16")

    def tensor(self, values, dtype="float64"):
        import torch

        return torch.tensor(np.array(values)).to(getattr(torch, dtype))

    def describe(self, tensor):
        import torch

        assert isinstance(tensor, torch.Tensor)
        plain = tensor.detach().resolve_conj().resolve_neg()
        plain = plain.float() if tensor.dtype == torch.bfloat16 else plain
        return str(tensor.dtype).removeprefix("torch."), plain.numpy()


class Cuda(Torch):
    def tensor(self, values, dtype="float64"):
        return super().tensor(values, dtype).to(gpus.device())

    def describe(self, tensor):
        assert tensor.device == gpus.device()
        return super().describe(tensor.cpu())


NUMPY, TORCH, CUDA = Numpy(), Torch(), Cuda()
# Sizes of job and links matter only to the engine, which numpy's case tests on all of them. The
# cases marked `adapter` test the conversion of tensors, so they run on 1 and 3 ranks in shared
# memory. gpu/test_routes.py has CUDA's other sizes and links, and real GPUs run every case.
_LIBRARIES = [
    pytest.param(NUMPY, id="numpy"),
    pytest.param(TORCH, id="torch", marks=pytest.mark.adapter),
    pytest.param(CUDA, id="cuda", marks=[pytest.mark.adapter, pytest.mark.cuda]),
]
each_host_library = pytest.mark.parametrize("lib", _LIBRARIES[:2])
each_library = pytest.mark.parametrize("lib", _LIBRARIES)
each_size = pytest.mark.ranks(1, 2, 3, 5)
each_link = pytest.mark.ranks(2, 3, transports=("auto", "mpi"))


def samples(*shape, salt=0):
    """Every rank's input, stacked. They are sixteenths below 2, which every float holds exactly."""
    return np.random.default_rng(salt).integers(-31, 32, (bf.size(), *shape)) / 16


def mixed(matrix, stacked):
    """This rank's part of the dense product. The row of `matrix` is the receiver."""
    return np.tensordot(matrix[bf.rank()], stacked, 1)


def default_matrix():
    """The plain mean over the exponential graph."""
    identity = np.eye(bf.size())
    shifts = [0, *(2**power for power in range(8) if 2**power < bf.size())]
    return sum(np.roll(identity, shift, axis=0) for shift in shifts) / len(shifts)


def nonzero(row):
    """The weights in a row or column of a matrix, by rank."""
    return {int(rank): float(row[rank]) for rank in np.flatnonzero(row)}


def ring_weights(shift=1):
    """Keywords for a dynamic mean with the rank `shift` places back."""
    source, destination = ((bf.rank() + step) % bf.size() for step in (-shift, shift))
    return {"self_weight": 0.5, "src_weights": {source: 0.5}, "dst_weights": [destination]}


@contextmanager
def raises(kind, *phrases):
    """The block raises exactly `kind`, not a subclass, with every phrase in the message."""
    with pytest.raises(kind) as caught:
        yield
    assert caught.type is kind, repr(caught.value)
    for phrase in phrases:
        assert phrase in str(caught.value), f"{phrase!r} is not in {caught.value!r}"


def wait_by_polling(handle):
    """As `wait`, but a call that would hang fails the test."""
    deadline = time.monotonic() + 20
    while not bf.poll(handle):
        assert time.monotonic() < deadline, "the operation does not end"
        time.sleep(0.001)
    return bf.wait(handle)


def assert_the_next_calls_work(name=None):
    x = samples(3, salt=99)
    gossip = bf.neighbor_allreduce_nonblocking(x[bf.rank()], **ring_weights(), name=name)
    NUMPY.check(wait_by_polling(gossip), (x[bf.rank()] + x[bf.rank() - 1]) / 2)
    NUMPY.check(wait_by_polling(bf.allreduce_nonblocking(x[bf.rank()], name=name)), x.mean(0))
