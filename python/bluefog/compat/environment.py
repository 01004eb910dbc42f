"""Bluefog's helper for setting environment variables in scripts and tests."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def env(**variables: object) -> Iterator[None]:
    """Set environment variables inside the block. Those given as None are left as they are."""
    given = {name: str(value) for name, value in variables.items() if value is not None}
    before = {name: os.environ.get(name) for name in given}
    try:
        _assign(given)
        yield
    finally:
        _assign(before)
