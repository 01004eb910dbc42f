"""Drift correction's state for the parameters of one device and precision, and its arithmetic."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from bluefog import _native
from bluefog._gossip.drift import BLOCK, CODEC
from bluefog._gossip.kept import KeptState
from bluefog._tensors.adapter import viewed
from bluefog.torch._tensors.adapter import TORCH
from bluefog.torch._tensors.private_api import foreach_add


class Slab:
    """The trackers and the corrections, in two arrays of `BLOCK` columns. Each parameter starts a
    new row, so that it shares no 4-bit scale with another."""

    def __init__(self, parameters: list[Tensor], dtype: torch.dtype, state: KeptState) -> None:
        self.parameters = parameters
        #: How many each parameter has.
        self.rows = [-(-p.numel() * (1 + p.is_complex()) // BLOCK) for p in parameters]
        *starts, count = accumulate(self.rows, initial=0)
        #: For each parameter: whether it is complex, and the arguments of `as_strided`.
        self._places = []
        for p, start in zip(parameters, starts, strict=True):
            strides = torch.empty(p.shape, device="meta").stride()
            offset = start * BLOCK // (1 + p.is_complex())
            self._places.append((p.is_complex(), (p.shape, strides, offset)))
        with torch.inference_mode(False):
            shape, device = (count, BLOCK), parameters[0].device
            self.tracker, self.correction = (
                torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)
            )
        self._trackers = self._adopt(state, "tracker", self.tracker)
        self._adopt(state, "correction", self.correction)

    def _adopt(self, state: KeptState, name: str, blocks: Tensor) -> dict[Tensor, Tensor]:
        """Move the tensors that are kept under this name into the blocks."""
        views = self.views(blocks)
        for p, view in views.items():
            if (kept := state.find(name, p)) is not None:
                view.copy_(kept)
            state.put(name, p, view)
        return views

    def views(self, blocks: Tensor) -> dict[Tensor, Tensor]:
        """Each parameter's part."""
        arrays = blocks, blocks.view(blocks.dtype.to_complex())
        parts = [arrays[is_complex].as_strided(*place) for is_complex, place in self._places]
        return dict(zip(self.parameters, parts, strict=True))

    @cached_property
    def message(self) -> Tensor:
        """Room for the encoded trackers."""
        return TORCH.bytes_beside(self.tracker, CODEC.message_len(_view(self.tracker)))

    def track(self, rate: float) -> None:
        """t <- t + rate (g + c - t)."""
        self.tracker.lerp_(self.correction, rate)
        if used := [p for p in self.parameters if p.grad is not None]:
            gradients: list[Any] = [p.grad for p in used]
            foreach_add([self._trackers[p] for p in used], gradients, alpha=rate)


class FusedCoder:
    """The `Coder` of a slab in the host's memory. It makes two passes over that, where separate
    operations make ten. The first is `Slab.track` too, and is made at once. The second leaves
    c + boost d in `result`, and with `adds_gradients` g + c + boost d."""

    def __init__(
        self,
        slab: Slab,
        result: Tensor,
        job: _native.Job,
        *,
        rate: float,
        boost: float,
        adds_gradients: bool,
    ) -> None:
        self._result, self._boost, self._adds_gradients = result, boost, adds_gradients
        #: Each parameter's part of `result`.
        self.parts = slab.views(result)
        gradients = [_gradient(p, room, job) if rate else None for p, room in self.parts.items()]
        tracker, correction = _view(slab.tracker), _view(slab.correction)
        self._trackers = _native.Trackers(tracker, correction, slab.rows, gradients)
        self.message = slab.message
        self._trackers.track(rate, _view(self.message))
        self._terms: list[tuple[_native.View, float]] = []

    def hear(self, terms: list[tuple[Tensor, float]]) -> None:
        self._terms = [(_view(message), weight) for message, weight in terms]

    def add_change(self, resets: bool) -> None:
        if not self._adds_gradients:
            self._trackers.drop_gradients()
        own, result = _view(self.message), _view(self._result)
        self._trackers.correct(own, self._terms, resets, self._boost, result)


def _view(tensor: Tensor) -> _native.View:
    return TORCH.view(tensor, False)


def _gradient(parameter: Tensor, room: Tensor, job: _native.Job) -> _native.View | None:
    """The gradient in the form of `room`, to which it is copied if need be."""
    if (gradient := parameter.grad) is None:
        return None
    if gradient.layout is not torch.strided:
        gradient = room.zero_().add_(gradient)
    elif not (
        type(gradient) is Tensor and gradient.dtype is room.dtype and gradient.is_contiguous()
    ):
        gradient = room.copy_(gradient)
    return viewed(gradient, False, False, job)[1]
