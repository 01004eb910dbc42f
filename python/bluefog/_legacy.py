"""The spellings of Bluefog 0.2.2. Each works, and warns once."""

import warnings
from collections.abc import Mapping
from typing import Any

RANK_SPELLINGS = {"neighbor_weights": "src_weights", "send_neighbors": "dst_weights"}
MACHINE_SPELLINGS = {
    "neighbor_machine_weights": "src_machine_weights",
    "send_neighbor_machines": "dst_machine_weights",
}

_warned: set[str] = set()


def warn_once(old: str, new: str, stacklevel: int) -> None:
    """`stacklevel` counts from the caller."""
    if old not in _warned:
        _warned.add(old)
        message = f"{old} is the spelling of Bluefog 0.2.2; write {new}"
        warnings.warn(message, FutureWarning, stacklevel=stacklevel + 1)


def respell(
    spellings: Mapping[str, str],
    by_position: tuple[Any, ...],
    by_old_name: dict[str, Any],
    **modern: Any,
) -> list[Any]:
    """The values of `modern`, with those filled in that a planner was given in the old ways."""
    if len(by_position) > len(modern):
        raise TypeError(f"too many positional arguments; the keywords are {', '.join(modern)}")
    given = list(zip(modern, by_position, strict=False))
    if given:
        warn_once("passing weights by position", f"keywords: {', '.join(modern)}", 4)
    for old, value in by_old_name.items():
        if old not in spellings:
            raise TypeError(f"unexpected keyword argument {old!r}")
        warn_once(old, spellings[old], 4)
        given.append((spellings[old], value))
    for name, value in given:
        if modern[name] is not None and name != "enable_topo_check":
            raise TypeError(f"{name} was given twice")
        modern[name] = value
    return list(modern.values())
