"""Notices a program that scales the updates of `gossip`, as in `params - rate * updates`.

That scales the mixing too: a small factor all but stops it, and a negative one drives the ranks
apart. A program may well change its parameters in other ways, as by a projection, so only a common
factor on many different updates, in several steps in a row, counts.
"""

from collections.abc import Iterable

import numpy as np

from bluefog._tensors.numpy import Array

_SAMPLE = 64
_DIFFERENT_UPDATES = 8
_STEPS = 3


def _sample(arrays: Iterable[Array]) -> Array:
    """Evenly spaced elements of the largest array."""
    largest = max(arrays, key=lambda it: it.size, default=np.zeros(0))
    return np.asarray(largest.flat[:: 1 + largest.size // _SAMPLE].real, np.float64)


def _common_factor(update: Array, move: Array) -> float | None:
    """The number that turns `update` into `move`, if there is one and it is neither 0 nor 1."""
    factor = float(update @ move / (update @ update))
    is_common = np.linalg.norm(move - factor * update) < 0.01 * np.linalg.norm(move)
    if is_common and abs(factor - 1) > 0.1 and len(np.unique(update)) >= _DIFFERENT_UPDATES:
        return factor
    return None


class ScalingCheck:
    """Compares each step's parameters with those that the step before has asked for."""

    def __init__(self, rank: int) -> None:
        self._rank, self._count = rank, 0
        self._old = self._mixed = np.zeros(0)

    def before_step(self, params: Iterable[Array]) -> None:
        old, self._old, factor = self._old, _sample(params), None
        if len(old) == len(self._old) == len(self._mixed):
            with np.errstate(all="ignore"):
                factor = _common_factor(self._mixed - old, self._old - old)
        self._count = self._count + 1 if factor else 0
        if self._count >= _STEPS:
            raise ValueError(
                f"bf.gossip on rank {self._rank}: the program multiplies its updates by "
                f"{factor:.2g}, and with them the mixing; apply them as they are, and put the "
                "factor inside, as in bf.gossip(optax.chain(..., optax.scale(factor))) or with "
                "optax.inject_hyperparams"
            )

    def after_step(self, mixed: Iterable[Array]) -> None:
        self._mixed = _sample(mixed)
