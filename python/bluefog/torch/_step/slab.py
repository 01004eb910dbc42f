"""Drift correction's state for the parameters of one device and precision, and its arithmetic."""

from collections.abc import Container, Iterable
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from bluefog import _native
from bluefog._gossip.drift import BLOCK, CODEC, Blocks
from bluefog._gossip.kept import KeptState
from bluefog._tensors.adapter import viewed
from bluefog.torch._tensors.adapter import TORCH
from bluefog.torch._tensors.private_api import foreach_add


def _rows(parameter: Tensor) -> int:
    return -(-parameter.numel() * (1 + parameter.is_complex()) // BLOCK)


class Slab:
    """The trackers and the corrections, in two arrays of `BLOCK` columns. Each parameter starts a
    new row, so that it shares no 4-bit scale with another."""

    def __init__(self, parameters: list[Tensor], tracker: Tensor, correction: Tensor) -> None:
        self.parameters, self.tracker, self.correction = parameters, tracker, correction
        self.is_on_host = not TORCH.is_on_gpu(tracker)
        #: How many each parameter has.
        self.rows = list(map(_rows, parameters))
        self._starts = list(accumulate(self.rows, initial=0))
        #: For each parameter: whether it is complex, its shape and strides, and its offset.
        self._places = [
            (p.is_complex(), p.shape, torch.empty(p.shape, device="meta").stride(), start * BLOCK)
            for p, start in zip(parameters, self._starts, strict=False)
        ]

    @classmethod
    def adopting(cls, parameters: list[Tensor], dtype: torch.dtype, state: KeptState) -> "Slab":
        """A new one, into which the tensors of `state` are moved."""
        shape, device = (sum(map(_rows, parameters)), BLOCK), parameters[0].device
        with torch.inference_mode(False):
            slab = cls(parameters, *(torch.zeros(shape, dtype=dtype, device=device) for _ in "tc"))
        for name, blocks in ("tracker", slab.tracker), ("correction", slab.correction):
            for p, view in zip(parameters, slab.views(blocks), strict=True):
                if (kept := state.find(name, p)) is not None:
                    view.copy_(kept)
                state.put(name, p, view)
        return slab

    def part(self, ids: Container[int]) -> "Slab | None":
        """A view of the parameters with these ids, which must follow one another."""
        if not (places := [at for at, p in enumerate(self.parameters) if id(p) in ids]):
            return None
        first, end = places[0], places[-1] + 1
        rows = slice(self._starts[first], self._starts[end])
        return Slab(self.parameters[first:end], self.tracker[rows], self.correction[rows])

    def views(self, blocks: Tensor) -> list[Tensor]:
        """Each parameter's part."""
        arrays, base = (blocks, blocks.view(blocks.dtype.to_complex())), blocks.storage_offset()
        return [
            arrays[is_complex].as_strided(shape, strides, (base + offset) >> is_complex)
            for is_complex, shape, strides, offset in self._places
        ]

    def blocks(self, job: _native.Job) -> Blocks:
        return Blocks(self.tracker, self.correction, TORCH.empty_like(self.tracker, job))

    def slopes(self, blocks: Blocks, boost: float | None) -> Iterable[tuple[Tensor, Tensor]]:
        """c + boost d for each parameter, or without a boost c. It overwrites d."""
        if boost is None:
            blocks.change.copy_(self.correction)
        else:
            torch.add(self.correction, blocks.change, alpha=boost, out=blocks.change)
        return zip(self.parameters, self.views(blocks.change), strict=True)

    @cached_property
    def _trackers(self) -> list[Tensor]:
        return self.views(self.tracker)

    @cached_property
    def message(self) -> Tensor:
        """Room for the encoded trackers."""
        return TORCH.bytes_beside(self.tracker, CODEC.message_len(_view(self.tracker)))

    @cached_property
    def for_native(self) -> tuple[_native.View, _native.View, _native.View]:
        """The tracker, the correction and the message."""
        return _view(self.tracker), _view(self.correction), _view(self.message)

    def track(self, rate: float) -> None:
        """t <- t + rate (g + c - t)."""
        self.tracker.lerp_(self.correction, rate)
        pairs = zip(self._trackers, (p.grad for p in self.parameters), strict=True)
        if used := [pair for pair in pairs if pair[1] is not None]:
            foreach_add(*map(list, zip(*used, strict=True)), alpha=rate)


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
        self._parameters, self._rooms = slab.parameters, slab.views(result)
        gradients = [_gradient(p, room, job) if rate else None for p, room in self.parts()]
        tracker, correction, self._own = slab.for_native
        self._trackers = _native.Trackers(tracker, correction, slab.rows, gradients)
        self.message = slab.message
        self._trackers.track(rate, self._own)
        self._terms: list[tuple[_native.View, float]] = []

    def parts(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each parameter, and its part of `result`."""
        return zip(self._parameters, self._rooms, strict=True)

    def hear(self, terms: list[tuple[Tensor, float]]) -> None:
        self._terms = [(_view(message), weight) for message, weight in terms]

    def add_change(self, resets: bool) -> None:
        if not self._adds_gradients:
            self._trackers.drop_gradients()
        self._trackers.correct(self._own, self._terms, resets, self._boost, _view(self._result))


def _view(tensor: Tensor) -> _native.View:
    return TORCH.view(tensor, False)


def _gradient(parameter: Tensor, room: Tensor, job: _native.Job) -> _native.View | None:
    """The gradient in the form of `room`, to which it is copied if need be."""
    if (gradient := parameter.grad) is None:
        return None
    plain = TORCH.plain if gradient.dtype is room.dtype else None
    if found := plain and plain.operands(gradient, True, False, job):
        return found[0][0]
    if gradient.layout is not torch.strided:
        gradient = room.zero_().add_(gradient)
    elif not (
        type(gradient) is Tensor and gradient.dtype is room.dtype and gradient.is_contiguous()
    ):
        gradient = room.copy_(gradient)
    return viewed(gradient, False, False, job)[1]
