"""Gives Adam's steps the length that they would have under DDP. docs/drift.md has the method.

Adam divides its step by the size of the gradients that it sees. One rank's are noisier, and so
larger, than the mean of all ranks. How much larger shows in how often two ranks' signs agree.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, optim

from bluefog.torch._tensors.norms import fetch_later

#: How many numbers of a gradient are compared.
SAMPLES = 1024
#: The weight of the newest comparison in the running mean.
_RATE = 0.05
#: One factor serves all parameters, and so lengthens the steps of those with little noise too.
_MOST = 4.0
#: These divide by a running size of the gradient plus `eps`. A subclass may do something else.
_ADAPTIVE = {
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SparseAdam,
}


def sample(tensor: Tensor, count: int = SAMPLES) -> Tensor:
    """At most so many numbers of a contiguous tensor. An odd stride avoids one column only."""
    return tensor.view(-1)[:: -(-tensor.numel() // count) | 1]


def sample_all(tensors: Sequence[Tensor]) -> Tensor:
    """A `sample` of several tensors, of any kind, in proportion to their sizes."""
    total = sum(map(Tensor.numel, tensors)) or 1
    parts = [sample(it.real.flatten(), -(-SAMPLES * it.numel() // total) or 1) for it in tensors]
    return torch.cat([part.to(tensors[0].device) for part in parts])[:SAMPLES]


class Gain:
    """The factor on one optimizer's learning rate. In each step call `hear`, and then `see`.

    Signs are sent a step after they were seen, so that `see` need not wait for a GPU.
    """

    def __init__(self, inner: optim.Optimizer) -> None:
        self._inner, self.applies = inner, type(inner) in _ADAPTIVE
        self.reset()

    def reset(self) -> None:
        """Make the factor 1, for steps that are not compared."""
        #: A running mean of the correlation between this rank's gradients and a peer's.
        self._correlation = 1.0
        #: The variance of the mean gradient's noise, over that of this rank's.
        self._share = 1.0
        self._signs: Callable[[], Tensor] = lambda: torch.zeros(0, dtype=torch.int8)

    @property
    def factor(self) -> float:
        """The size of this rank's gradient over that of the mean gradient."""
        common = max(self._correlation, 0.0)
        return min(1 / math.sqrt(common + (1 - common) * self._share), _MOST)

    def see(self, gradient: Tensor) -> None:
        """Take in a `sample` of the gradient that the inner optimizer gets in this step."""
        self._signs = fetch_later((gradient > 0).to(torch.int8) - (gradient < 0).to(torch.int8))

    def note(self) -> NDArray[np.uint8]:
        """What to tell the peers: a bit for each sign. Its length never changes."""
        signs = self._signs().numpy()
        return np.packbits(np.pad(signs < 0, (0, SAMPLES - len(signs))))

    def hear(self, notes: Sequence[NDArray[np.uint8]], share: float) -> None:
        """Compare the peers' notes with the own."""
        signs = self._signs().numpy()
        if share >= 1:
            self._share = 1.0
        if not (notes and signs.any()):
            return
        theirs = 1 - 2 * np.unpackbits(notes, axis=1, count=len(signs)).mean(axis=0)
        agreement = theirs @ signs / np.count_nonzero(signs)
        # This holds for two normal variables.
        correlation = math.sin(math.pi / 2 * agreement)
        self._correlation += _RATE * (correlation - self._correlation)
        self._share = min(share, 1.0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """In the block, the optimizer steps as if its second moments were those of the mean."""
        factor, changed = self.factor, []
        for group in self._inner.param_groups if self.applies and factor != 1 else ():
            factors = {"lr": factor, "eps": factor}
            if type(self._inner) is optim.AdamW or group.get("decoupled_weight_decay"):
                factors["weight_decay"] = 1 / factor
            own = {key: group[key] for key in factors}
            group |= {key: own[key] * factors[key] for key in factors}
            changed.append((group, own))
        try:
            yield
        finally:
            for group, own in changed:
                group |= own

    def state_dict(self) -> dict[str, Any]:
        return {"correlation": self._correlation, "share": self._share, "signs": self._signs()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._correlation, self._share = saved["correlation"], saved["share"]
        signs = saved["signs"].to("cpu", copy=True)
        self._signs = lambda: signs
