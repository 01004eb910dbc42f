"""Norms of tensors, and their use to detect that the program has overwritten a parameter."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor


def _fetch(vectors: Sequence[Tensor]) -> list[list[float]]:
    """The numbers of each vector. A GPU is waited for once, not once for each."""
    kinds: defaultdict[object, list[Tensor]] = defaultdict(list)
    for vector in vectors:
        kinds[vector.device, vector.dtype].append(vector)
    numbers = {kind: iter(torch.cat(alike).tolist()) for kind, alike in kinds.items()}
    return [list(islice(numbers[it.device, it.dtype], it.numel())) for it in vectors]


def fetch_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start to copy it to the host. The result waits for that copy, and not for later work."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait


def _norm(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(tensor.detach(), dtype=dtype)
    return norm.view(1)


def lengths(tensors: Iterable[Tensor]) -> list[float]:
    """The norm of each."""
    return [norm for (norm,) in _fetch(list(map(_norm, tensors)))]


def length(tensors: Iterable[Tensor]) -> float:
    """The norm of all the tensors together. Infinite on a NaN, an infinity or an overflow."""
    total = math.hypot(*lengths(tensors))
    return math.inf if math.isnan(total) else total


def _fingerprints(parameters: Sequence[Tensor]) -> dict[int, list[float]]:
    """By each parameter's id: its norm, and a few numbers to show a change of sign or order. The
    layout does not count."""
    norms, samples = [], []
    for parameter in parameters:
        flat = parameter.detach().reshape(-1)
        norms.append(_norm(flat))
        samples.append(flat[:: len(flat) // 7 + 1].clone())
    found = zip(parameters, _fetch(norms), _fetch(samples), strict=True)
    return {id(parameter): norm + sample for parameter, norm, sample in found}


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
        self._prints = _fingerprints(parameters)

    def find(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that were newly overwritten since `note`. Call this as a step starts."""
        now = _fingerprints(parameters).items()
        recurring = self._written
        self._written = {key for key, found in now if self._prints.get(key, found) != found}
        fresh = [p for p in parameters if id(p) in self._written and id(p) not in recurring]
        if self._is_resumed:
            self._is_resumed, self._written = False, set(map(id, parameters))
        return fresh
