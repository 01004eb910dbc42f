"""`@pytest.mark.ranks(1, 3)` runs a test's body on every rank of a real job of each size.

The body runs between `init` and `shutdown`. Its parameters and fixtures must be picklable. The
mark takes these keywords:

- `transports=("auto", "mpi")` repeats the test on each link. MPI on over 2 ranks is `thorough`.
- `thorough=(5,)` adds sizes that only `make test-thorough` runs.
- `env={...}` is set before `init`.
- `fresh=True` gives the test a job that serves no other.
- `fork=False` does too, and its ranks start without torch; see fork_server.py.

A test marked `cuda` has a GPU for its torch tensors, real or not; see gpu/gpus.py. One marked
`stand_ins` drives the stand-ins for the CUDA driver and NCCL itself.
"""

import inspect
import os
import signal
import sys
import zlib
from contextlib import ExitStack, nullcontext
from functools import partial

import gpus
import pytest

import fork_server
from standing_job import StandingJobs

_jobs = StandingJobs()


@pytest.fixture(autouse=True)
def job_shape(request):
    return getattr(request, "param", None)


def pytest_configure(config):
    # A shell's `&` and nohup ignore these, which the jobs that tests signal would inherit.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Hundreds of processes import bluefog, and should not each compile it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # xdist's workers share their controller's servers. A real CUDA driver does not survive a fork.
    if not hasattr(config, "workerinput") and not gpus.ARE_REAL:
        stack = ExitStack()
        stack.enter_context(fork_server.running(gpus.environment()))
        config.add_cleanup(stack.close)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        further = marker.kwargs.get("thorough", ())
        shapes = [
            pytest.param(
                (size, link),
                id=f"{size}ranks" + "-mpi" * (link == "mpi"),
                marks=[pytest.mark.thorough] * (size in further or (link == "mpi" and size > 2)),
            )
            for link in marker.kwargs.get("transports", ("auto",))
            for size in (*marker.args, *further)
        ]
        metafunc.parametrize("job_shape", shapes, indirect=True)


def _repeats_numpys_case(item):
    """Whether a case marked `adapter` has a job that it does not need; see operands.py."""
    marker = item.get_closest_marker("ranks")
    if not (marker and item.get_closest_marker("adapter")) or gpus.ARE_REAL:
        return False
    size, link = item.callspec.params["job_shape"]
    return link != "auto" or (3 in marker.args and size not in (1, 3))


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _repeats_numpys_case(item)]


def _setting(item):
    """Makes the context in which the body runs."""
    for mark, context in [("cuda", gpus.in_use), ("stand_ins", gpus.watched)]:
        if item.get_closest_marker(mark):
            return partial(context, seed=zlib.crc32(item.name.encode()))
    return nullcontext


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if marker := pyfuncitem.get_closest_marker("ranks"):
        test, values = pyfuncitem.obj, pyfuncitem.funcargs
        arguments = {name: values[name] for name in inspect.signature(test).parameters}
        inputs = arguments, marker.kwargs.get("env", {}), _setting(pyfuncitem)
        fork = marker.kwargs.get("fork", True)
        _jobs.run(values["job_shape"], test, inputs, marker.kwargs.get("fresh", not fork), fork)
        return True


def pytest_sessionfinish():
    _jobs.close()
