"""A tensor library on the stand-in's GPUs, whose streams run late and whose memory is checked."""

import os
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import cache

import numpy as np
import stand_in

import bluefog.numpy as bf
from bluefog import _native
from bluefog._tensors.adapter import adapters
from bluefog.common.util import env


@cache
def stream(device=None):
    """The program's stream on a GPU; by default on this rank's."""
    return stream(bf.rank()) if device is None else stand_in.Stream(device)


#: Set it to say that the program has a NCCL communicator of its own.
has_other_nccl = threading.Event()


@cache
def native_device(index):
    return _native.Device(index, lambda: stream(index).handle, has_other_nccl.is_set)


class Array:
    """Doubles on a GPU. They are NaN until written."""

    def __init__(self, shape, device):
        self.shape, self.device = tuple(shape), device
        self.nbytes = 8 * int(np.prod(shape))
        self.buffer = stand_in.Buffer(device, max(self.nbytes, 8))

    def write(self, values):
        """Only queues the write."""
        stream(self.device).write(self.buffer, np.asarray(values, np.float64))
        return self

    def __array__(self, dtype=None, copy=None):
        data = stream(self.device).read(self.buffer)
        return data[: self.nbytes].view(np.float64).reshape(self.shape)

    def view(self, owner=None, address=None):
        dtype, device = _native.DType("float64", 8), native_device(self.device)
        return _native.View(
            owner or self.buffer, address or self.buffer.address, dtype, self.shape, device
        )


def on_gpu(values, device=None):
    return Array(np.shape(values), bf.rank() if device is None else device).write(values)


class _Adapter:
    plain = None

    def dense(self, tensor, writable):
        return tensor

    def view(self, dense, pin):
        return dense.view()

    def empty_like(self, dense, job):
        return Array(dense.shape, dense.device)

    def adopt(self, memory, like, job):
        result = Array(memory.shape, like.device)
        job.run(_native.Operation.copy((result.view(memory, memory.address), result.view())), None)
        return result

    def commit(self, tensor, dense):
        return tensor


adapters[Array] = _Adapter()


def assert_close(array, expected):
    np.testing.assert_allclose(np.asarray(array), expected, rtol=0, atol=1e-13)


def connect():
    """Brings NCCL up, which the first call would otherwise do."""
    bf.allreduce(on_gpu([1.0]))
    bf.barrier()


def restart(**variables):
    """Has the settings read again, with these variables."""
    bf.shutdown()
    with env(**variables):
        bf.init()


@contextmanager
def counting():
    """Gives a counter that, after the block, holds what the stand-ins have counted in it."""
    before, counts = stand_in.counts(), stand_in.counts()
    yield counts
    counts.clear()
    counts.update(stand_in.counts() - before)


@contextmanager
def logging():
    """Gives a list that, after the block, holds the lines that this rank has logged in it."""
    lines, saved = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            lines += log.read().splitlines()
            print(*lines, sep="\n", file=sys.stderr)
