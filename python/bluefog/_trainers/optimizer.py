"""The options that every trainer takes, and the `GossipOptimizer` that it makes from them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

import bluefog.torch as bf
from bluefog._trainers.private_api import OrdinaryScaling
from bluefog._trainers.tensors import is_readable
from bluefog.torch._step.inner_state import is_from_torch
from bluefog.torch.algorithms import ALGORITHMS, Algorithm
from bluefog.torch.compression import Compression

if TYPE_CHECKING:
    import networkx as nx

    from bluefog.topology import Schedule

#: In an optimizer's `state_dict()`: the name under which all ranks' states were saved with it.
TAG = "gossip_checkpoint"
#: Whether a `TrainerOptimizer` is taking its step, in which other optimizers may take theirs.
is_stepping = ContextVar("is_stepping", default=False)

_UPDATES_IN_BACKWARD = "updates the weights during backward, where they cannot be mixed"
#: By the name of the class, since most are in packages that we do not import.
_REFUSED = {
    "Lomo": _UPDATES_IN_BACKWARD,
    "AdaLomo": _UPDATES_IN_BACKWARD,
    "LayerWiseDummyOptimizer": _UPDATES_IN_BACKWARD,
    "ZeroRedundancyOptimizer": "broadcasts the weights to all ranks in every step",
    "PostLocalSGDOptimizer": "averages the weights by itself",
}


@dataclass(frozen=True)
class Options:
    """Arguments for `GossipOptimizer`; see there."""

    algorithm: str | Algorithm = "drift_corrected"
    topology: Schedule | nx.Graph | None = None
    compression: str | torch.dtype | Compression | None = None
    num_steps_per_communication: int = 1
    drift_correction: bool | None = None

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> Options:
        """Leaves the trainer's own keywords."""
        names = [name for name in keywords if name in cls.__dataclass_fields__]
        return cls(**{name: keywords.pop(name) for name in names})

    @property
    def acts_as_ddp(self) -> bool:
        """Whether all ranks get the same gradient in every step."""
        algorithm = self.algorithm
        if isinstance(algorithm, str) and algorithm in ALGORITHMS:
            algorithm = ALGORITHMS[algorithm]()
        keeps_replicas = isinstance(algorithm, Algorithm) and algorithm.keeps_replicas
        return keeps_replicas and self.num_steps_per_communication == 1

    def wrap(self, optimizer: Optimizer, models: Sequence[nn.Module]) -> TrainerOptimizer:
        """Collective. The ranks have made their models equal already."""
        if isinstance(optimizer, bf.GossipOptimizer):
            raise ValueError(
                "the trainer makes the GossipOptimizer; remove the line that wraps the optimizer, "
                "and give algorithm, topology and compression to the trainer"
            )
        if reason := _REFUSED.get(type(optimizer).__name__):
            raise ValueError(f"{type(optimizer).__name__} {reason}; use another optimizer")
        # An algorithm's object has state, and serves one optimizer.
        arguments = vars(self) | {"algorithm": copy.deepcopy(self.algorithm)}
        return TrainerOptimizer(optimizer, models, broadcast=False, **arguments)


def _needs_closure(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, LBFGS) or not is_from_torch(optimizer)


class TrainerOptimizer(OrdinaryScaling, bf.GossipOptimizer):
    """It equals the plain optimizer, by which the trainers find the optimizer of a scheduler."""

    #: Runs before each step.
    before_step: Callable[[], None] | None = None
    #: The `TAG` to save, until the next step, and the one that was loaded.
    saved_as: str | None = None
    loaded_from: str | None = None
    _has_stepped = False
    #: A weight as it was after the last step. It shares that memory.
    _own: torch.Tensor | None = None

    def __init__(self, optimizer: Optimizer, models: Sequence[nn.Module], **options: Any) -> None:
        self._plain = optimizer
        super().__init__(optimizer, models, **options)

    def __eq__(self, other: object) -> bool:
        return getattr(other, "_plain", other) is self._plain

    def __hash__(self) -> int:
        return hash(self._plain)

    def step(self, closure: Callable[[], Any] | None = None, **arguments: Any) -> Any:
        if closure and not _needs_closure(self._plain):
            # Lightning runs every batch in a closure, inside which no exchange can start early.
            with torch.enable_grad():
                loss = closure()
            self.step(**arguments)
            return loss
        if self.before_step:
            self.before_step()
        self._has_stepped, self.saved_as = True, None
        token = is_stepping.set(True)
        try:
            return super().step(closure, **arguments)
        finally:
            is_stepping.reset(token)
            self.note_weights(are_own=True)

    def _first_weight(self) -> torch.Tensor | None:
        weights = (it for group in self.param_groups for it in group["params"])
        return next((it.data for it in weights if it.requires_grad and is_readable(it)), None)

    def note_weights(self, are_own: bool) -> None:
        """Whether they may now differ from other ranks'."""
        self._own = self._first_weight() if are_own else None

    @property
    def has_own_weights(self) -> bool:
        """As last noted, but False inside `bf.averaged`, which puts the mean in other memory."""
        if (own := self._own) is None or (now := self._first_weight()) is None:
            return False
        is_moved = (own.device, own.dtype) != (now.device, now.dtype)
        return is_moved or own.data_ptr() == now.data_ptr()

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Exchange even if the block skips the step, as `GradScaler` does after an overflow. The
        neighbours may have had none, and wait for this rank."""
        self._has_stepped = False
        yield
        if not self._has_stepped:
            # This is how `GradScaler` tells an optimizer to leave the gradients unused.
            self.found_inf = torch.ones(())
            try:
                self.step()
            finally:
                del self.found_inf

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.saved_as:
            state[TAG] = self.saved_as
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loaded_from = state_dict.get(TAG)
        super().load_state_dict({key: it for key, it in state_dict.items() if key != TAG})
