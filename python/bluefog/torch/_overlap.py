"""Starting an exchange at the forward pass, in the loops where that changes no result."""

import warnings
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TypeAlias

import torch
from torch import Tensor

from bluefog.torch._buckets import Buckets
from bluefog.torch._exchanges import Exchanges, Route

#: Completes an early exchange, given the tensors that have not changed since its start.
Finish: TypeAlias = Callable[[Sequence[Tensor]], None]


class Stage(Enum):
    #: The first exchange, which often follows a dry run or the loading of weights.
    WARMING_UP = auto()
    #: The second shows whether the loop leaves alone what an early start would have read.
    REHEARSING = auto()
    ON = auto()
    OFF = auto()


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor._version


def start_early(exchanges: Exchanges, buckets: Buckets, route: Route) -> Finish:
    """An exchange that only reads the tensors until it is finished, so the program can use them."""
    operations = exchanges.start(buckets, lambda b: route((b.view, b.spare()[1])))

    def finish(tensors: Sequence[Tensor]) -> None:
        exchanges.finish(buckets, operations)
        wanted = set(map(id, tensors))
        for bucket in buckets:
            for tensor, result in zip(bucket.tensors, bucket.spare()[0], strict=True):
                if id(tensor) in wanted:
                    tensor.detach().copy_(result)

    return finish


class Overlap:
    """One optimizer's early exchanges. The peers cannot tell them from late ones, so each rank
    decides by itself. `edges` is any value that changes when the exchange's weights do."""

    def __init__(self) -> None:
        self._stage = Stage.WARMING_UP
        self._forget()

    def _forget(self) -> None:
        #: Whether a forward pass has been noted since the last exchange. The rest is what it saw.
        self.is_noted = False
        self._stamps: dict[int, tuple[int, int]] = {}
        self._edges: object = None
        self._copies: list[Tensor] = []
        self._early: Finish | ValueError | None = None

    def note(self, parameters: Sequence[Tensor], edges: object) -> bool:
        """A forward pass leads to an exchange. Returns whether to `start` it now."""
        self.is_noted, self._edges = True, edges
        self._stamps = {id(p): _stamp(p) for p in parameters}
        if self._stage is Stage.REHEARSING:
            # Writes through `.data`, and those of fused optimizers, leave the stamps as they are.
            self._copies = [p.detach().clone() for p in parameters]
        return self._stage is Stage.ON

    def start(self, begin: Callable[[], Finish]) -> None:
        try:
            self._early = begin()
        except ValueError as refusal:
            self._early = refusal

    def finish(self, parameters: Sequence[Tensor], edges: object) -> bool:
        """The exchange is due. Completes it and returns true, if it has been started."""
        if not self.is_noted:
            return False
        intact = [p for p in parameters if self._stamps.get(id(p)) == _stamp(p)]
        is_regular = len(intact) == len(parameters) == len(self._stamps) and edges == self._edges
        if self._stage is Stage.WARMING_UP:
            self._stage = Stage.REHEARSING
        elif not is_regular or not all(map(torch.equal, parameters, self._copies)):
            self._stage = Stage.OFF
        elif self._stage is Stage.REHEARSING:
            self._stage = Stage.ON
        early = self._early
        self._forget()
        if early is None:
            return False
        if isinstance(early, ValueError):
            raise early
        early(intact)
        if not is_regular:
            warnings.warn(
                "parameters or gossip weights changed after the forward pass that began this "
                "exchange, so it used the old weights and left out the changed parameters; "
                "later exchanges wait for step()",
                stacklevel=2,
            )
        return True
