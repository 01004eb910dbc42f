"""The group of all ranks, on which the module-level functions act.

This is the only global state of a job; in a simulation each rank's thread has its own. Code
below the public functions is handed a `Group`.
"""

import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from bluefog import _native
from bluefog._group import Group
from bluefog._group.base import NOT_INITIALIZED
from bluefog._group.subgroups import GroupOfOthers
from bluefog._process import exit
from bluefog._process.rank_lock import is_spawned_child_starting
from bluefog._process.refusals import refuse_lone_process, refuse_torch_spawn
from bluefog._process.settings import Settings, read_settings
from bluefog._process.start import start_job
from bluefog._process.timeline import open_timeline

T = TypeVar("T")
P = ParamSpec("P")
Result = TypeVar("Result", covariant=True)
Function = TypeVar("Function", bound=Callable[..., Any])

_group: Group | None = None
#: Takes its place in the thread of a simulated rank.
simulated: ContextVar[Group | None] = ContextVar("simulated", default=None)
#: Whether `init` ran while `multiprocessing` was starting this process; see `refuse_torch_spawn`.
_began_in_spawning = False


class TakesGroup(Protocol[P, Result]):
    """A function that also takes `group=`, which Python's types cannot add to a signature."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...
    @overload
    def __call__(self, *args: Any, group: Group | None, **kwargs: Any) -> Any: ...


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
    if group := simulated.get():
        if not group.is_open:
            group.open(group.settings, None)
        return group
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
    group = simulated.get() or _group
    return group is not None and group.is_open


def close_default_group() -> None:
    if (group := simulated.get() or _group) and group.is_open:
        group.close()


def default_group() -> Group:
    if (group := simulated.get() or _group) is None or not group.is_open:
        raise ValueError(NOT_INITIALIZED)
    if _began_in_spawning and group.size == 1:
        refuse_torch_spawn()
    return group


def as_group(group: object) -> Group:
    """The group that a `group=` argument stands for."""
    if group is None:
        return default_group()
    if isinstance(group, GroupOfOthers):
        group.refuse()
    if not isinstance(group, Group):
        raise TypeError(f"group must be a result of bf.new_group, not {type(group).__name__}")
    if not group.is_open:
        raise ValueError("this group has ended with bf.shutdown(); make a new one")
    return group


def of_default_group(method: Callable[Concatenate[Group, P], T]) -> Callable[P, T]:
    """The module-level function for a method that concerns all ranks."""

    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return method(default_group(), *args, **kwargs)

    return described_as(method, function)


def of_group(method: Callable[Concatenate[Group, P], T]) -> TakesGroup[P, T]:
    """The module-level function for a method, or for a function that takes a group first."""

    def function(*args: Any, group: Group | None = None, **kwargs: Any) -> T:
        return method(as_group(group), *args, **kwargs)

    return cast("TakesGroup[P, T]", described_as(method, function))


def replayed(method: Callable[Concatenate[Group, P], T]) -> TakesGroup[P, T]:
    """As `of_group`, for a collective whose result a newcomer takes from the journal."""

    def function(*args: Any, group: Group | None = None, **kwargs: Any) -> T:
        group = as_group(group)
        if group.journal is None or group.loop_optimizers is not None:
            return method(group, *args, **kwargs)
        tensor = args[0] if args else kwargs.get("tensor")
        return group.recorded(method.__name__, partial(method, group, *args, **kwargs), tensor)

    return cast("TakesGroup[P, T]", described_as(method, function))


def described_as(method: Callable[..., Any], function: Function) -> Function:
    """Give a module-level function its method's name, signature and documentation."""
    function.__name__ = function.__qualname__ = method.__name__
    # `pickle` finds a function by its module and name.
    function.__module__, function.__doc__ = "bluefog.numpy", method.__doc__
    _, *parameters = inspect.signature(method).parameters.values()
    if group := inspect.signature(function).parameters.get("group"):
        parameters.append(group)
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
