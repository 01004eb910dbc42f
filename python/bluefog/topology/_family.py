"""Remembers which function has made a graph, so that a job that grows can make a larger one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Family(NamedTuple):
    """The graphs or schedules that one call would make for each number of nodes."""

    #: The call, without that number.
    name: str
    build: Callable[[int], Any]

    def __deepcopy__(self, _: object) -> Family:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # `build` may be a lambda of the program's, so a pickled schedule keeps only its rounds.
        return type(None), ()


#: For networkx graphs. An attribute would keep their pickles from loading without this package.
_of_graphs: WeakKeyDictionary[Any, Family] = WeakKeyDictionary()


def set_family(graph: Any, family: Family) -> None:
    """`graph` is a networkx graph or a `Schedule`."""
    if hasattr(graph, "adj"):
        _of_graphs[graph] = family
    else:
        vars(graph)["_family"] = family


def family_of(graph: Any) -> Family | None:
    """None if it cannot be made for another size."""
    if not hasattr(graph, "adj"):
        return getattr(graph, "_family", None)
    # The program may have changed the graph.
    family = _of_graphs.get(graph)
    return family if family and family.build(len(graph)).adj == graph.adj else None


def resizable(function: Builder) -> Builder:
    """For a function whose first argument is the number of nodes. A call with a sequence, such as
    a grid's shape, fits only one size."""
    signature = inspect.signature(function)

    @wraps(function)
    def build(*args: Any, **kwargs: Any) -> Any:
        graph, bound = function(*args, **kwargs), signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if all(isinstance(it, Integral | None) for it in bound.args):
            others = [it if it is None else int(it) for it in bound.args[1:]]
            name = f"{function.__name__}({', '.join(map(str, ['n', *others]))})"
            set_family(graph, Family(name, lambda size: build(size, *others)))
        return graph

    return cast(Builder, build)
