"""Starting an exchange at the forward pass, in the loops where that changes no result."""

import warnings
from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from bluefog import _native
from bluefog.torch._buckets import Buckets
from bluefog.torch._exchanges import Exchanges, Route


class Stage(Enum):
    #: The first exchange, which often follows a dry run or the loading of weights.
    WARMING_UP = auto()
    #: The second shows whether the loop leaves alone what an early start would have read.
    REHEARSING = auto()
    ON = auto()
    OFF = auto()


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor._version


class EarlyExchange:
    """An exchange that only reads the tensors until `finish`, so that the program can use them."""

    def __init__(self, exchanges: Exchanges, buckets: Buckets, route: Route) -> None:
        self._exchanges, self._buckets = exchanges, buckets
        self._operations: list[_native.Pending] = []
        self._refusal: ValueError | None = None
        try:
            self._operations = exchanges.start(buckets, lambda b: route((b.view, b.spare[1])))
        except ValueError as refusal:
            self._refusal = refusal

    def finish(self, tensors: Sequence[Tensor]) -> None:
        """Give these of the tensors their results."""
        if self._refusal:
            raise self._refusal
        self._exchanges.finish(self._buckets, self._operations)
        wanted = set(map(id, tensors))
        for bucket in self._buckets:
            for tensor, result in zip(bucket.tensors, bucket.spare[0], strict=True):
                if id(tensor) in wanted:
                    tensor.detach().copy_(result)


class Overlap:
    """One optimizer's early exchanges. The peers cannot tell them from late ones, so each rank
    decides by itself. `edges` is any value that changes when the exchange's weights do."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges, self._stage = exchanges, Stage.WARMING_UP
        self._forget()

    def _forget(self) -> None:
        #: Whether a forward pass has been noted since the last exchange. The rest is what it saw.
        self.is_noted = False
        self._stamps: dict[int, tuple[int, int]] = {}
        self._edges: object = None
        self._copies: list[Tensor] = []
        self._early: EarlyExchange | None = None

    def note(self, parameters: Sequence[Tensor], edges: object) -> bool:
        """A forward pass leads to an exchange. Returns whether to `start` it now."""
        self.is_noted, self._edges = True, edges
        self._stamps = {id(p): _stamp(p) for p in parameters}
        if self._stage is Stage.REHEARSING:
            # Writes through `.data`, and those of fused optimizers, leave the stamps as they are.
            self._copies = [p.detach().clone() for p in parameters]
        return self._stage is Stage.ON

    def start(self, buckets: Buckets, route: Route) -> None:
        self._early = EarlyExchange(self._exchanges, buckets, route)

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
        early.finish(intact)
        if not is_regular:
            warnings.warn(
                "parameters or gossip weights changed after the forward pass that began this "
                "exchange, so it used the old weights and left out the changed parameters; "
                "later exchanges wait for step()",
                stacklevel=2,
            )
        return True
