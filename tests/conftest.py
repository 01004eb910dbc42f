"""`@pytest.mark.ranks(1, 3)` runs a test's body on every rank of a real job of each size.

The body runs between `init` and `shutdown`. Its parameters and fixtures must be picklable.
`transports=("auto", "mpi")` repeats it on each link, and `env={...}` is set before `init`.
"""

import inspect
import signal

import pytest

from standing_job import StandingJobs

_jobs = StandingJobs()


@pytest.fixture(autouse=True)
def job_shape(request):
    return getattr(request, "param", None)


def pytest_configure():
    # A shell's `&` and nohup ignore these, which the jobs that tests signal would inherit.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        transports = marker.kwargs.get("transports", ("auto",))
        shapes = [(size, transport) for transport in transports for size in marker.args]
        names = [f"{size}ranks" + "-mpi" * (transport == "mpi") for size, transport in shapes]
        metafunc.parametrize("job_shape", shapes, ids=names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if marker := pyfuncitem.get_closest_marker("ranks"):
        test, values = pyfuncitem.obj, pyfuncitem.funcargs
        arguments = {name: values[name] for name in inspect.signature(test).parameters}
        _jobs.run(values["job_shape"], test, arguments, marker.kwargs.get("env", {}))
        return True


def pytest_sessionfinish():
    _jobs.close()
