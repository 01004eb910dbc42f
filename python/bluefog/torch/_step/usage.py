"""Which parameters some rank is using. Drift correction leaves the others alone, since a gradient
of zero would still apply weight decay."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bluefog._gossip.drift import UNUSED


class Usage:
    def __init__(self) -> None:
        self._parameters: Sequence[Tensor] = []
        #: For each of those; see `DriftExchange.run`.
        self.idle = np.zeros(0, np.uint8)
        #: The same for parameters that have been frozen, or loaded.
        self.others: dict[Tensor, int] = {}

    def of(self, parameters: Sequence[Tensor]) -> list[int]:
        known = self.others | dict(zip(self._parameters, self.idle.tolist(), strict=True))
        return [known.get(p, UNUSED) for p in parameters]

    def arrange(self, parameters: Sequence[Tensor]) -> None:
        """From now on `idle` is about these."""
        self.others |= zip(self._parameters, self.idle.tolist(), strict=True)
        self.idle = np.array([self.others.get(p, UNUSED) for p in parameters], np.uint8)
        self._parameters = parameters

    def note_gradients(self) -> None:
        self.idle[[p.grad is not None for p in self._parameters]] = 0

    def unused(self) -> list[Tensor]:
        return [self._parameters[place] for place in np.flatnonzero(self.idle >= UNUSED).tolist()]
