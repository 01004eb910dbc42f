"""Checks of users' arguments. Each converts a value, or raises an error that names it."""

import difflib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex, TypeVar

import numpy as np

T = TypeVar("T")


def as_index(value: Any, count: int, role: str) -> int:
    """A rank or a machine's number, given as any kind of integer."""
    try:
        index = operator.index(value)
    except TypeError:
        raise TypeError(f"{role} must be an integer, not {value!r}") from None
    if not 0 <= index < count:
        raise ValueError(f"{role} {index} is out of range: the job has 0 to {count - 1}")
    return index


def as_ranks(values: Any, count: int, argument: str) -> list[int]:
    """Ranks, given as any sequence of integers."""
    if not isinstance(values, Iterable):
        raise TypeError(f"{argument} must be a list of ranks, not {values!r}")
    role = f"in {argument}, rank"
    return [as_index(value, count, role) for value in values]


def as_weight(value: Any, role: str) -> float:
    """A weight, given as any kind of real number."""
    # numpy's complex numbers convert too, by dropping a part.
    if not hasattr(value, "__float__") or isinstance(value, np.complexfloating):
        raise TypeError(f"{role} must be a real number, not {value!r}")
    return float(value)


def by_name(noun: str, name: str, choices: Mapping[str, Callable[[], T]]) -> T:
    if name not in choices:
        guesses = difflib.get_close_matches(name, choices, n=1)
        hint = f"did you mean {guesses[0]!r}?" if guesses else f"choose from {', '.join(choices)}"
        raise ValueError(f"there is no {noun} {name!r}; {hint}")
    return choices[name]()


def as_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= (count := operator.index(value)) <= most:
        bound = f"at least {least}" if count < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, not {count}")
    return count


def as_number(name: str, value: Any, interval: str) -> float:
    """`interval` is written as in mathematics: "(0, 1]" or "[0, inf)"."""
    number = as_weight(value, name)
    low, high = map(float, interval[1:-1].split(","))
    is_end = (number == low and interval[0] == "[") or (number == high and interval[-1] == "]")
    if not (low < number < high or is_end):
        raise ValueError(f"{name} must be in {interval}, not {number}")
    return number
