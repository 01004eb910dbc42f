"""The spellings of weights in Bluefog 0.2.2: other keywords, and arguments by position.

Each still works, and warns once.
"""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from bluefog._caller import warn
from bluefog._default_group import TakesGroup, as_group, described_as
from bluefog._group import Group
from bluefog._group.neighbors import weighted_edges

T = TypeVar("T")
P = ParamSpec("P")

RANK_SPELLINGS = {"neighbor_weights": "src_weights", "send_neighbors": "dst_weights"}
MACHINE_SPELLINGS = {
    "neighbor_machine_weights": "src_machine_weights",
    "send_neighbor_machines": "dst_machine_weights",
}

_warned: set[str] = set()


def _warn_once(old: str, new: str) -> None:
    if old not in _warned:
        _warned.add(old)
        warn(f"{old} is the spelling of Bluefog 0.2.2; write {new}", FutureWarning)


def _respelled(
    spellings: Mapping[str, str], by_position: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """A call's arguments after the tensor, by today's names; and what is wrong with them."""
    order = ["self_weight", *spellings.values(), "enable_topo_check", "name"]
    given, fault = list(zip(order, by_position, strict=False)), None
    if len(by_position) > len(order):
        fault = f"too many positional arguments; the keywords are {', '.join(order)}"
    elif given:
        _warn_once("passing weights by position", f"keywords: {', '.join(order)}")
    modern = {name: value for name, value in keywords.items() if name not in spellings}
    for old in filter(spellings.__contains__, keywords):
        _warn_once(old, spellings[old])
        given.append((spellings[old], keywords[old]))
    for name, value in given:
        if modern.get(name) is not None and name != "enable_topo_check":
            fault = fault or f"{name} was given twice"
        else:
            modern[name] = value
    return modern, fault


def _accepting(spellings: Mapping[str, str], method: Callable[..., T]) -> Callable[..., T]:
    old_sources, old_destinations = spellings

    def function(*args: Any, group: Group | None = None, **keywords: Any) -> T:
        group = as_group(group)
        if len(args) > 1 or old_sources in keywords or old_destinations in keywords:
            (keywords, fault), args = _respelled(spellings, args[1:], keywords), args[:1]
            if fault:
                edges = weighted_edges(group, keywords) if spellings is RANK_SPELLINGS else None
                group.reject(fault, keywords.get("name"), edges)
                raise TypeError(fault)
        return method(group, *args, **keywords)

    return described_as(method, function)


def between_ranks(method: Callable[Concatenate[Group, P], T]) -> TakesGroup[P, T]:
    """The module-level function for a form of `neighbor_allreduce`."""
    return _accepting(RANK_SPELLINGS, method)


def between_machines(method: Callable[Concatenate[Group, P], T]) -> TakesGroup[P, T]:
    """The same for `hierarchical_neighbor_allreduce`."""
    return _accepting(MACHINE_SPELLINGS, method)


def old_attribute(old: str, new: str) -> property:
    """An optimizer's attribute under its old name."""

    def assign(owner: object, value: Any) -> None:
        _warn_once(old, new)
        setattr(owner, new, value)

    return property(lambda owner: getattr(owner, new), assign, doc=f"Now called `{new}`.")
