"""Checks of the settings that users give to optimizers, algorithms and compressors."""

import difflib
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex, TypeVar

from bluefog._neighbourhood import as_weight

T = TypeVar("T")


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
