"""The group of all ranks, on which the module-level functions act.

This is the only global state of a job. Code below the public functions is handed a `Group`.
"""

import inspect
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from bluefog import _native
from bluefog._group import Group
from bluefog._group.base import NOT_INITIALIZED
from bluefog._process import exit
from bluefog._process.launch import find_launch, is_under_bfrun, is_under_mpi
from bluefog._process.libmpi import load_libmpi
from bluefog._process.rank_lock import is_spawned_child_starting, lock_rank
from bluefog._process.refusals import refuse_lone_mpi4py, refuse_lone_process, refuse_torch_spawn
from bluefog._process.rendezvous import lateness, meet
from bluefog._process.settings import Settings, read_settings
from bluefog._process.timeline import open_timeline

T = TypeVar("T")
P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])

_group: Group | None = None
#: Whether `init` ran while `multiprocessing` was starting this process; see `refuse_torch_spawn`.
_began_in_spawning = False


def _join_job(settings: Settings) -> _native.Job:
    launch, uses_mpi = find_launch(os.environ), is_under_mpi(os.environ)
    has_launcher = uses_mpi or is_under_bfrun(os.environ)
    if not (launch or has_launcher):
        refuse_lone_process(os.environ)
    refuse_lone_mpi4py(os.environ)
    if launch and settings.transport == "mpi":
        raise ValueError(
            "BLUEFOG_TRANSPORT is 'mpi', but neither bfrun nor mpirun has started this job; "
            "use one of those, or unset it"
        )
    lock_rank(launch, os.environ)
    if uses_mpi:
        load_libmpi()
    secret, timeout = os.fsencode(settings.secret), settings.timeout
    rendezvous = meet(launch, secret, os.environ, timeout) if launch else None
    network = settings.launcher_address or None
    try:
        return _native.Job(settings.transport, timeout, rendezvous, has_launcher, secret, network)
    except TimeoutError as error:
        place = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        rank, size = (launch.rank, launch.size) if launch else place
        raise lateness(error, rank, size, timeout) from None


def connect(settings: Settings) -> Group:
    """Connect to the other ranks, unless connected already: a process joins only once."""
    global _group
    if _group is None:
        job = _join_job(settings)
        exit.register(job)
        _group = Group(job)
    if _group.size == 1:
        # Only now is it known whether MPI could use the launcher.
        refuse_lone_process(os.environ)
    return _group


def open_default_group() -> Group:
    """Read the settings and open the group, unless it is open."""
    global _began_in_spawning
    if _group and _group.is_open:
        return _group
    settings = read_settings(os.environ)
    _native.set_logging(settings.log_level, not settings.log_hide_time)
    _began_in_spawning = is_spawned_child_starting()
    group = connect(settings)
    job, prefix = group.job, settings.timeline
    job.set_gpu_settings(
        settings.nccl_library or None, settings.operations_by_host(), settings.timeout
    )
    job.set_timeout(settings.timeout)
    timeline = open_timeline(prefix, group.rank, group.size) if prefix else None
    job.set_timeline(timeline)
    group.open(settings, timeline)
    return group


def is_initialized() -> bool:
    return _group is not None and _group.is_open


def close_default_group() -> None:
    if _group and _group.is_open:
        _group.close()


def default_group() -> Group:
    if _group is None or not _group.is_open:
        raise ValueError(NOT_INITIALIZED)
    if _began_in_spawning and _group.size == 1:
        refuse_torch_spawn()
    return _group


def of_default_group(method: Callable[Concatenate[Group, P], T]) -> Callable[P, T]:
    """The module-level function for a method, or for a function that takes a group first."""

    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return method(default_group(), *args, **kwargs)

    return described_as(method, function)


def described_as(method: Callable[..., Any], function: Function) -> Function:
    """Give a module-level function its method's name, signature and documentation."""
    function.__name__ = function.__qualname__ = method.__name__
    # `pickle` finds a function by its module and name.
    function.__module__, function.__doc__ = "bluefog.numpy", method.__doc__
    _, *parameters = inspect.signature(method).parameters.values()
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
