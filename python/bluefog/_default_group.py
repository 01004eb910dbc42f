"""The group of all ranks, on which the module-level functions act.

This is the only global state of a job. Code below the public functions is handed a `Group`.
"""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from bluefog import _native
from bluefog._group import Group
from bluefog._group.base import NOT_INITIALIZED
from bluefog._process import exit
from bluefog._process.rank_lock import is_spawned_child_starting
from bluefog._process.refusals import refuse_lone_process, refuse_torch_spawn
from bluefog._process.settings import Settings, read_settings
from bluefog._process.start import start_job
from bluefog._process.timeline import open_timeline

T = TypeVar("T")
P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])

_group: Group | None = None
#: Whether `init` ran while `multiprocessing` was starting this process; see `refuse_torch_spawn`.
_began_in_spawning = False


def connect(settings: Settings) -> Group:
    """Connect to the other ranks, unless connected already: a process joins only once."""
    global _group
    if _group is None:
        job = start_job(settings)
        exit.register(job)
        _group = Group(job)
    if _group.size == 1 and not _group.survives:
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
    timeline = open_timeline(prefix, job, group.size) if prefix else None
    job.set_timeline(timeline)
    group.open(settings, timeline)
    if group.is_newcomer():
        group.read_briefing()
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


def replayed(method: Callable[Concatenate[Group, P], T]) -> Callable[P, T]:
    """As `of_default_group`, for a collective whose result a newcomer takes from the journal."""

    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        group = default_group()
        if group.journal is None or group.loop_optimizers is not None:
            return method(group, *args, **kwargs)
        tensor = args[0] if args else kwargs.get("tensor")
        return group.recorded(method.__name__, partial(method, group, *args, **kwargs), tensor)

    return described_as(method, function)


def described_as(method: Callable[..., Any], function: Function) -> Function:
    """Give a module-level function its method's name, signature and documentation."""
    function.__name__ = function.__qualname__ = method.__name__
    # `pickle` finds a function by its module and name.
    function.__module__, function.__doc__ = "bluefog.numpy", method.__doc__
    _, *parameters = inspect.signature(method).parameters.values()
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
