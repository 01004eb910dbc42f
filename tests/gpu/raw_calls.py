"""Calls the stand-ins directly, to test them.

The dynamic loader reads LD_LIBRARY_PATH only at the start, so each body runs in new processes, for
which this is the script.
"""

import contextlib
import ctypes
import importlib
import inspect
import os
import struct
import subprocess
import sys
import tempfile
import time
from ctypes import byref, c_int, c_uint64
from pathlib import Path

import numpy as np
import stand_in
from stand_in import Buffer, Stream, violations

PTX = Path(__file__).parents[2] / "core/cuda/kernels/mix.ptx"
NOT_READY, IN_PROGRESS = 600, 7
UINT8, INT8 = 1, 0
UNSET = -(2**31)
DATA = np.arange(64, dtype=np.uint8)


def on_stand_ins(size=1, codes=None, **variables):
    """Runs the body in `size` processes. If it takes arguments, they are the rank and NCCL's id.

    The processes share a new working directory, for `mark` and `wait_for`.
    """

    def decorate(body):
        def test():
            command = [sys.executable, __file__, body.__module__, body.__name__]
            env = os.environ | stand_in.environment() | {"OPENBLAS_NUM_THREADS": "1"} | variables
            name = f"bluefog-stand-in-nccl-{os.urandom(8).hex()}"
            with contextlib.ExitStack() as stack:
                ranks, folder = [], stack.enter_context(tempfile.TemporaryDirectory())
                for rank in range(size):
                    ranks.append(subprocess.Popen([*command, str(rank), name], env=env, cwd=folder))
                    stack.enter_context(ranks[-1])
                    stack.callback(ranks[-1].kill)
                assert [rank.wait(60) for rank in ranks] == (codes or [0] * size)

        test.body = body
        return test

    return decorate


def mark(name):
    Path(name).touch()


def wait_for(name):
    """Waits until another of the test's processes has called `mark(name)`."""
    while not Path(name).exists():
        time.sleep(0.001)


class Library:
    """Passes every integer as 64 bits, which suits narrower parameters too."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, function):
        call = getattr(ctypes.CDLL(self.name), function)
        return lambda *values: call(*(c_uint64(v) if isinstance(v, int) else v for v in values))


cu, nccl = Library("libcuda.so.1"), Library(os.environ.get("BLUEFOG_NCCL_LIBRARY"))


def make(function, *arguments):
    result = c_uint64()
    assert function(byref(result), *arguments) == 0, violations()
    return result.value


def enter(device=0):
    assert cu.cuInit(0) == 0
    context = make(cu.cuDevicePrimaryCtxRetain, make(cu.cuDeviceGet, device))
    assert cu.cuCtxPushCurrent_v2(context) == 0
    return Stream(device)


def record(handle):
    event = make(cu.cuEventCreate, 2)
    assert cu.cuEventRecord(event, handle) == 0
    return event


def completes(event, seconds=10):
    deadline = time.monotonic() + seconds
    while (code := cu.cuEventQuery(event)) == NOT_READY and time.monotonic() < deadline:
        time.sleep(0.001)
    return code == 0


def filled(stream, array=DATA):
    buffer = Buffer(stream.device, array.nbytes)
    stream.write(buffer, array)
    return buffer


def pinned(nbytes):
    address = make(cu.cuMemHostAlloc, nbytes, 1)
    return address, np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def violated(*phrases):
    found = violations()
    assert found
    assert all(phrase in violation for violation in found for phrase in phrases), found


def is_poison(array):
    return (array == 0xFF).all()


class UniqueId(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 128),)


def new_id():
    unique_id = UniqueId()
    assert nccl.ncclGetUniqueId(byref(unique_id)) == 0
    return unique_id


def config(size=40, magic=0xCAFEBEEF, blocking=0, unset=UNSET):
    return struct.pack("NIIiiiiP", size, magic, 21700, blocking, unset, unset, unset, 0)


class Communicator:
    def __init__(self, stream, rank=0, size=1, unique_id=None):
        if unique_id is None:
            unique_id = new_id()
        handle = c_uint64()
        code = nccl.ncclCommInitRankConfig(byref(handle), size, unique_id, rank, config())
        assert code == IN_PROGRESS
        self.handle, self.stream = handle.value, stream

    def state(self):
        state = c_int()
        assert nccl.ncclCommGetAsyncError(self.handle, byref(state)) == 0
        return state.value

    def leave(self, state=IN_PROGRESS):
        while (new := self.state()) == state:
            time.sleep(0.001)
        return new

    def post(self, sends=(), receives=(), dtype=UINT8):
        assert nccl.ncclGroupStart() == 0
        for call, side in [(nccl.ncclSend, sends), (nccl.ncclRecv, receives)]:
            for peer, buffer in side:
                call(buffer.address, buffer.nbytes, dtype, peer, self.handle, self.stream.handle)
        return nccl.ncclGroupEnd()

    def launch(self, *arguments, **options):
        """Returns an event behind the group."""
        assert self.post(*arguments, **options) in (0, IN_PROGRESS)
        assert self.leave() == 0
        return record(self.stream.handle)

    def abort(self):
        assert nccl.ncclCommAbort(self.handle) == 0


def main(module, name, rank, unique_id):
    test = getattr(importlib.import_module(module), name)
    body = getattr(test, "body", test)
    arguments = (int(rank), UniqueId(unique_id.encode()))
    body(*arguments[: len(inspect.signature(body).parameters)])
    left = violations()
    assert not left, left


if __name__ == "__main__":
    # Under its own name, so that the tests and this script share its classes.
    importlib.import_module("raw_calls").main(*sys.argv[1:])
