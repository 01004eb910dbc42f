"""Norms of tensors, and their use to detect that the program has overwritten a parameter."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def norms(tensors: Iterable[Tensor]) -> list[float]:
    found = [
        torch.linalg.vector_norm(t.detach(), dtype=torch.promote_types(t.dtype, torch.float32))
        for t in tensors
    ]
    return list(map(float, found))


def length(tensors: Iterable[Tensor]) -> float:
    """The norm of all the tensors together. Infinite on a NaN, an infinity or an overflow."""
    total = math.hypot(*norms(tensors))
    return math.inf if math.isnan(total) else total


def _fingerprint(parameter: Tensor) -> list[float]:
    """The norm, and a few numbers to show a change of sign or order. The layout does not count."""
    flat = parameter.detach().reshape(-1)
    return norms([flat]) + flat[:: len(flat) // 7 + 1].tolist()


class Writes:
    """Finds the parameters that the program has overwritten, by whatever means, between two steps.

    Messages that were in flight during a write are out of date. But a write that recurs before
    every step, such as a clamp, is a part of the training, and is reported only the first time.
    """

    def __init__(self, is_resumed: bool = False) -> None:
        """After a load, a write is taken to recur, as it would have in an unbroken run."""
        self._is_resumed = is_resumed
        self._prints: dict[int, list[float]] = {}
        self._written: set[int] = set()

    def note(self, parameters: Sequence[Tensor]) -> None:
        """Record the parameters. Call this at the end of a step."""
        self._prints = {id(p): _fingerprint(p) for p in parameters}

    def find(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that were newly overwritten since `note`. Call this as a step starts."""
        now = [(id(p), _fingerprint(p)) for p in parameters]
        recurring = self._written
        self._written = {key for key, found in now if self._prints.get(key, found) != found}
        fresh = [p for p in parameters if id(p) in self._written and id(p) not in recurring]
        if self._is_resumed:
            self._is_resumed, self._written = False, set(map(id, parameters))
        return fresh
