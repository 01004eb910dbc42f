"""Adds a framework's own advice to the engine's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from bluefog.errors import MismatchError


@contextmanager
def hinting(hint: str) -> Iterator[None]:
    """Adds the hint to a `MismatchError` of the block."""
    try:
        yield
    except MismatchError as error:
        raise MismatchError(f"{error}; {hint}") from None
