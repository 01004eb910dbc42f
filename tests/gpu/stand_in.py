"""Stand-ins for the CUDA driver and NCCL, on which the real GPU code runs without a GPU.

Start a job with `environment()`. All the rest is for the processes of such a job.

The stand-ins run a stream's work only when something needs it, so a missing wait gives wrong
numbers. A broken rule is recorded in `violations()`, and a NCCL transfer that is pending for
STAND_IN_PATIENCE seconds (20) becomes one too. STAND_IN_NCCL_VERSION sets NCCL's version.
"""

import collections
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import tempfile
import weakref
from ctypes import c_bool, c_char_p, c_double, c_int, c_uint64
from pathlib import Path

import numpy as np

_ROOT = Path(__file__).resolve().parents[2]
_SOURCES = Path(__file__).resolve().with_name("stand_ins")
_KERNELS = _ROOT / "core/cuda/kernels"
_DRIVER, _NCCL = "libcuda.so.1", "libnccl_stand_in.so"
_COMPILER = "c++ -std=c++17 -O1 -ffp-contract=off -shared -fPIC -pthread -Wl,-Bsymbolic"

# These are as in state.h and memory.h.
_MOST_DEVICES = 64
_TAG_SHIFT, _POSED = 48, 0x80

# The result of each function of controls.cpp, and then its arguments.
_CONTROLS = {
    "counts": [c_char_p],
    "take_violations": [c_char_p],
    "inject": [None, c_char_p, c_int, c_int],
    "pending_injections": [c_int],
    "clear_injections": [None],
    "end_stall": [None],
    "go_silent": [None, c_bool],
    "block_aborts": [None, c_int],
    "reset": [None, c_uint64],
    "allocate": [c_uint64, c_int, c_uint64],
    "create_stream": [c_uint64, c_int],
    "eager_stream": [c_uint64, c_int],
    "free": [c_char_p, c_uint64],
    "hold": [c_char_p, c_uint64, c_bool],
    "capture": [c_char_p, c_uint64, c_bool],
    "write": [c_char_p, *[c_uint64] * 4],
    "copy": [c_char_p, *[c_uint64] * 4],
    "read": [c_char_p, *[c_uint64] * 4, c_double],
}


def header(name):
    """NVIDIA's own header, so that the compiler checks the stand-ins' signatures."""
    package = importlib.util.find_spec("nvidia")
    for folder in package.submodule_search_locations if package else []:
        for path in sorted(Path(folder).glob(f"*/include/{name}")):
            return path
    raise RuntimeError(f"no NVIDIA wheel has {name}; they come with torch's CUDA build")


def _compile(part, output, headers, *libraries):
    # As one unit, since reading the headers takes most of the time.
    unit = "".join(f'#include "{path}"\n' for path in sorted(_SOURCES.glob(f"{part}/*.cpp")))
    command = [*_COMPILER.split(), *(f"-I{path.parent}" for path in headers), "-o", output]
    command += [f"-Wl,-soname,{output.name},-rpath,$ORIGIN,--no-undefined"]
    command += ["-x", "c++", "-", "-x", "none", *libraries]
    subprocess.run(command, input=unit, text=True, check=True, timeout=240)


@functools.cache
def _build():
    headers = [header("cuda.h"), header("nccl.h"), *sorted(_KERNELS.glob("*.cu*"))]
    digest = hashlib.sha256(_COMPILER.encode())
    for path in [*headers, *sorted(_SOURCES.glob("*/*"))]:
        digest.update(path.read_bytes())
    folder = _ROOT / "target/stand_ins" / digest.hexdigest()[:16]
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                _compile("driver", draft / _DRIVER, headers)
                _compile("nccl", draft / _NCCL, headers, draft / _DRIVER)
                _compile("stub", draft / "libcuda.so", headers)
                draft.rename(folder)
    return folder


def environment(gpus=4, seed=0):
    """Builds the stand-ins if need be, and gives the variables that make a process use them.

    `gpus` may also be "broken", for which cuInit fails, or "crash", for which it aborts.
    """
    folder = _build()
    paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "BLUEFOG_NCCL_LIBRARY": str(folder / _NCCL),
        "STAND_IN_GPUS": str(gpus),
        "STAND_IN_SEED": str(seed),
    }


@functools.cache
def _control(name):
    try:
        function = getattr(ctypes.CDLL(_DRIVER), f"stand_in_{name}")
    except (OSError, AttributeError) as error:
        raise RuntimeError("this process was not started with stand_in.environment()") from error
    function.restype, *arguments = _CONTROLS[name]
    function.argtypes = arguments
    return function


def _demand(name, *arguments):
    refusal = _control(name)(*arguments).decode()
    if refusal == "timeout":
        raise TimeoutError("the stream is held, or waits for something that is stuck")
    if refusal:
        raise ValueError(refusal)


def _checked(device):
    if not 0 <= device < _MOST_DEVICES:
        raise ValueError(f"there is no device {device}")
    return device


def counts():
    """The calls of each exported function since `reset`, and some totals.

    Those are kernel_bytes_read, kernel_bytes_written, nccl_bytes_sent, bytes_up, bytes_down,
    pageable_copies, and nccl_peers: the ranks that sends and receives have connected to.
    device_bytes and pinned_bytes are what the driver's callers hold now.
    """
    pairs = map(str.split, _control("counts")().decode().splitlines())
    return +collections.Counter({name: int(count) for name, count in pairs})


def violations():
    """Takes the rules that have been broken since the last call."""
    return _control("take_violations")().decode().splitlines()


def inject(function, code, skip=0):
    """Makes one call of `function` return `code` and do nothing, after `skip` other calls.

    With "async", a NCCL group stays unfinished, and `code` becomes its communicator's error.
    """
    if function != "async" and not hasattr(ctypes.CDLL(_NCCL), function):
        raise ValueError(f"the stand-ins do not export {function}")
    _control("inject")(function.encode(), code, skip)


def leave_out(function, skip=0):
    """Makes one call succeed without doing anything, as if the caller had not made it."""
    inject(function, -1, skip)


def stall_download(skip):
    """Holds a stream at a copy to the host, after `skip` others, until `end_stall`."""
    _control("inject")(b"stall", 1, skip)


def end_stall():
    _control("end_stall")()


def pending_injections():
    return _control("pending_injections")()


def clear_injections():
    _control("clear_injections")()


def go_silent(on=True):
    """Stops this process's NCCL from moving data, with no error. It still joins and connects."""
    _control("go_silent")(on)


def block_aborts(when="after freeing the stream"):
    """Keeps ncclCommAbort from returning, until this is called with None."""
    _control("block_aborts")([None, "after freeing the stream", "at once"].index(when))


def reset(seed):
    """Reseeds, forgets counts, violations and injections, and ends silence, holds and captures."""
    _control("reset")(seed)


def pose(host_address, nbytes, device):
    """A device address that is backed by this host memory. Its bounds and life are unchecked."""
    if host_address < 0 or (host_address + nbytes) >> _TAG_SHIFT:
        raise ValueError(f"{host_address:#x} is not a host address")
    return (_POSED + _checked(device)) << _TAG_SHIFT | host_address


def eager_stream(device):
    """The handle of a stream for code that the host runs at once, as torch does on the CPU.

    A record on it is complete at once, and a wait on it blocks the caller.
    """
    return _control("eager_stream")(_checked(device))


class Buffer:
    """A program's device memory, full of NaN at first. It is freed with this object.

    After that, any work on it but a `Stream`'s own is a violation, and reads NaN.
    """

    def __init__(self, device, nbytes):
        self.device, self.nbytes = _checked(device), nbytes
        self.address = _control("allocate")(device, nbytes)
        if not self.address:
            raise MemoryError(f"no room for {nbytes} bytes")
        weakref.finalize(self, _demand, "free", self.address).atexit = False


class Stream:
    """A program's stream. Its handle stays valid for the life of the process."""

    def __init__(self, device):
        self.device = _checked(device)
        self.handle = _control("create_stream")(device)

    def hold(self):
        """Keeps all that is queued from now on from running, until `release`."""
        _demand("hold", self.handle, True)

    def release(self):
        _demand("hold", self.handle, False)

    def capture(self, on):
        """Pretends to capture a graph, which makes the driver's work on it a violation."""
        _demand("capture", self.handle, on)

    def write(self, buffer, array):
        """Queues a write of the array as it is now."""
        array = np.ascontiguousarray(array)
        _demand("write", self.handle, buffer.address, array.ctypes.data, array.nbytes)

    def copy(self, target, source):
        """Queues a copy of all of `source`."""
        _demand("copy", self.handle, target.address, source.address, source.nbytes)

    def read(self, buffer, timeout=60):
        """Runs the stream, and only what it depends on, and gives the bytes as they are then."""
        result = np.empty(buffer.nbytes, np.uint8)
        _demand("read", self.handle, result.ctypes.data, buffer.address, result.nbytes, timeout)
        return result
