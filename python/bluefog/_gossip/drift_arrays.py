"""Drift correction for frameworks whose tensors reach the exchange as numpy arrays."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bluefog._gossip.drift import BLOCK, RATE, Blocks
from bluefog._tensors.numpy import Array


def tracked(tracker: Any, correction: Any, gradient: Any) -> Any:
    """The tracker once it has taken in a gradient. The arrays may be of any library."""
    return tracker + RATE * (gradient + correction - tracker)


class Layout:
    """Where each parameter lies in `Blocks`. Each starts a block, so it shares no 4-bit scale."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._sizes = list(sizes)
        *self._starts, self.rows = accumulate((-(-it // BLOCK) for it in self._sizes), initial=0)

    def zeros(self, dtype: DTypeLike) -> Blocks:
        return Blocks(*np.zeros((len(Blocks._fields), self.rows, BLOCK), dtype))

    def parts(self, blocks: Array) -> list[Array]:
        """A flat view for each parameter."""
        places = zip(self._starts, self._sizes, strict=True)
        return [blocks[start:].reshape(-1)[:size] for start, size in places]
