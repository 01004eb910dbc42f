"""Has a model hold the mean of the ranks' for a while, as `bf.averaged` does for one block.

Trainers call a hook at the start of an evaluation and another at its end, and in between they may
save each rank's own state, or load other weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

import bluefog.torch as bf
from bluefog._trainers.job import check_all_are_at
from bluefog._trainers.tensors import Tensors, as_module, differing, fingerprint


class _Held(NamedTuple):
    tensor: Tensor
    own: Tensor
    fingerprint: int


@contextmanager
def _swapping() -> Iterator[None]:
    # Lightning evaluates in inference mode, whose tensors could not be trained afterwards.
    with torch.inference_mode(False), torch.no_grad():
        yield


class Mean:
    def __init__(self, find_tensors: Callable[[], Tensors]) -> None:
        self._find_tensors = find_tensors
        self._held: list[_Held] = []
        #: The tensors' addresses when they were last equal on all ranks. They change if that was
        #: inside a `bf.averaged` of the program's own, which has ended since.
        self._agreed: list[int] | None = None

    def _addresses(self) -> list[int]:
        tensors = self._find_tensors().values()
        return [it.data_ptr() for it in tensors if it.layout == torch.strided]

    @property
    def is_current(self) -> bool:
        """Whether this rank's model is the mean. This does not communicate."""
        return self._agreed is not None and self._agreed == self._addresses()

    def note_agreement(self) -> None:
        self._agreed = self._addresses()

    @property
    def is_held(self) -> bool:
        """Whether some of this rank's own values have been put aside."""
        return bool(self._held)

    def hold(self, place: str) -> bool:
        """Collective. The model is the mean until `release`. Returns as `check_all_are_at`."""
        have_come = check_all_are_at(place)
        self.release()
        with _swapping():
            if tensors := differing(self._find_tensors()):
                with bf.averaged(as_module(tensors)):
                    means = [(it, it.data) for it in tensors.values()]
                for tensor, mean in means:
                    self._held.append(_Held(tensor, tensor.data, fingerprint(mean)))
                    tensor.data = mean
        self.note_agreement()
        return have_come

    def release(self) -> None:
        """Go back to this rank's own values, except in tensors that the program has written to."""
        self._agreed = None
        while self._held:
            tensor, own, before = self._held.pop()
            with _swapping():
                _put_back(tensor, own, keeps_values=fingerprint(tensor) != before)

    def keep(self) -> None:
        """Make what the model holds now this rank's own."""
        was_current = self.is_current
        with _swapping():
            while self._held:
                tensor, own, _ = self._held.pop()
                _put_back(tensor, own, keeps_values=True)
        self._agreed = self._addresses() if was_current else None

    @contextmanager
    def held(self, place: str) -> Iterator[None]:
        """The model is the mean in the block. Collective, unless it is so already."""
        if self.is_current:
            yield
            return
        self.hold(place)
        try:
            yield
        finally:
            self.release()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The model has this rank's own values in the block, for reading."""
        with _swapping():
            means = [(it.tensor, it.tensor.data) for it in self._held]
            for tensor, own, _ in self._held:
                tensor.data = own
        try:
            yield
        finally:
            with _swapping():
                for tensor, mean in means:
                    tensor.data = mean


def _put_back(tensor: Tensor, own: Tensor, keeps_values: bool) -> None:
    """Windows and flat buffers refer to the old memory, so it is reused wherever it still fits."""
    if (tensor.shape, tensor.dtype, tensor.device) == (own.shape, own.dtype, own.device):
        tensor.data = own.copy_(tensor) if keeps_values else own
    elif not keeps_values:
        tensor.data = own.to(tensor.device)
