"""Makes an operation's blocking, nonblocking and in-place methods from one description of it.

That description is a *planner*: a method that takes a `Mode` and the user's arguments, checks them,
and returns a `Plan`.
"""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar

from bluefog import _native, _turns
from bluefog._group.base import CountedEdges, GroupState
from bluefog._tensors.adapter import Views, adapter_for, viewed

G = TypeVar("G", bound=GroupState)
T = TypeVar("T")
P = ParamSpec("P")

#: Turns what the engine returns into the result.
Finish: TypeAlias = Callable[[Any], T]
#: The operation, the user's name for it, and the function that builds its result.
Plan: TypeAlias = tuple[_native.Operation, str | None, Finish[T]]


class Mode(NamedTuple):
    """The form in which an operation is being called."""

    in_place: bool
    #: Whether the program runs on meanwhile, so that its tensors must be pinned.
    background: bool

    def operands(self, job: _native.Job, tensor: T) -> tuple[Views, Finish[T]]:
        """The views and the `Finish` for an operation whose result is shaped like its input."""
        adapter, (in_place, background) = adapter_for(tensor), self
        plain = adapter.plain
        if found := plain and plain.operands(tensor, in_place, background, job):
            views, result = found
        else:
            dense = adapter.dense(tensor, in_place)
            result = dense if in_place else adapter.empty_like(dense, job)
            views = (
                adapter.view(dense, background),
                None if in_place else adapter.view(result, False),
            )
        return views, (lambda _: adapter.commit(tensor, result)) if in_place else lambda _: result

    def gathered(self, job: _native.Job, tensor: T) -> tuple[_native.View, Finish[T]]:
        """The view and the `Finish` for an operation whose result the engine allocates."""
        dense, view = viewed(tensor, False, self.background, job)
        return view, lambda memory: adapter_for(tensor).adopt(memory, dense, job)


class Handle(Generic[T]):
    """An operation in flight. Pass it to `poll`, and once to `wait`."""

    __slots__ = ("_finish", "_group", "_pending")

    def __init__(self, group: GroupState, pending: _native.Pending, finish: Finish[T]) -> None:
        self._group, self._pending, self._finish = group, pending, finish

    def poll(self) -> bool:
        """The same as the function `poll`."""
        _turns.pause()
        return self._pending.poll()

    def wait(self) -> T:
        """The same as the function `wait`."""
        memory = self._pending.wait()
        finish = self._finish
        # A spent handle should not keep the tensors alive.
        del self._finish
        result = finish(memory)
        self._group.update_view()
        return result

    def then(self, change: Callable[[T], T]) -> "Handle[T]":
        """Have `wait` pass the result through `change`."""
        finish = self._finish
        self._finish = lambda memory: change(finish(memory))
        return self


def _checked(handle: Handle[T]) -> Handle[T]:
    if not isinstance(handle, Handle):
        raise TypeError(f"expected the handle of a nonblocking call, not {type(handle).__name__}")
    return handle


def poll(handle: Handle[Any]) -> bool:
    """Whether a nonblocking operation has ended, so that `wait` would return at once."""
    return _checked(handle).poll()


def wait(handle: Handle[T]) -> T:
    """Wait for a nonblocking operation, and return its result. A handle gives its result once."""
    return _checked(handle).wait()


Planner: TypeAlias = Callable[Concatenate[G, Mode, P], Plan[T]]
#: Takes the arguments of a call that has failed, by name. Gives the edges on which it is counted.
EdgesOf: TypeAlias = Callable[[GroupState, dict[str, Any]], CountedEdges]


def _counted_by_all(group: GroupState, arguments: dict[str, Any]) -> None:
    return None


def _method(planner: Planner[G, P, T], mode: Mode, edges: EdgesOf | None) -> Callable[..., Any]:
    own, _, *parameters = inspect.signature(planner).parameters.values()
    positional = [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD]

    def method(group: G, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            operation, name, finish = planner(group, mode, *args, **kwargs)
        except Exception as error:
            if edges:
                given: dict[str, Any] = dict(zip(positional, args, strict=False)) | kwargs
                group.reject(str(error), given.get("name"), edges(group, given))
            raise
        if mode.background:
            return Handle(group, group.job.start(operation, name), finish)
        result = finish(group.job.run(operation, name))
        if group.survives:
            group.update_view()
        return result

    # For `help`, and for Python's own errors about the arguments.
    base = planner.__qualname__ = planner.__name__.lstrip("_")
    method.__name__ = base + "_nonblocking" * mode.background + "_" * mode.in_place
    notes = ["overwrites `tensor` with the result"] * mode.in_place
    notes += ["returns a handle for `wait`; leave the tensor alone until then"] * mode.background
    method.__doc__ = f"As `{base}`, but {' and '.join(notes)}." if notes else planner.__doc__
    method.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
    return method


def blocking(
    planner: Planner[G, P, T], in_place: bool = False, edges: EdgesOf | None = _counted_by_all
) -> Callable[Concatenate[G, P], T]:
    """`edges` says whom to tell of bad arguments. It is None if no peer waits for the call."""
    return _method(planner, Mode(in_place, background=False), edges)


def nonblocking(
    planner: Planner[G, P, T], in_place: bool = False, edges: EdgesOf | None = _counted_by_all
) -> Callable[Concatenate[G, P], Handle[T]]:
    return _method(planner, Mode(in_place, background=True), edges)
