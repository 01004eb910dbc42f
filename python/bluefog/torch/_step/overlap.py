"""Mixes the parameters for `Step.combine`, during the forward and backward passes if that is safe.

An exchange that starts at the forward pass sends the parameters as they are then. That changes no
result only if the loop leaves them and the gossip weights alone until `step()`. So the second
exchange is a *rehearsal*: it starts in `step()`, and checks that it could have started early.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from operator import attrgetter

import torch
from torch import Tensor

from bluefog import _native
from bluefog._caller import warn
from bluefog._gossip.buckets import Bucket
from bluefog._gossip.exchanges import Finish
from bluefog._group import Group
from bluefog._native import Codec
from bluefog.torch._step import arrivals
from bluefog.torch._step.step import Combiner, Step
from bluefog.torch._tensors.adapter import TORCH, cannot_overlap
from bluefog.torch._tensors.private_api import version_of


class _Stage(Enum):
    #: The first exchange, which often follows a dry run or the loading of weights.
    WARMING_UP = auto()
    REHEARSING = auto()
    ON = auto()
    OFF = auto()


def _is_wanted(group: Group, parameters: Sequence[Tensor]) -> bool:
    """Whether starting early can save time. Within one host an exchange is all CPU work, so unless
    a rank has a core to spare, starting early hides nothing and adds a copy."""
    if group.settings.overlap != "auto":
        return group.settings.overlap == "always"
    has_spare_core = group.size * (torch.get_num_threads() + 1) <= _native.cores()
    return has_spare_core or len(set(group.job.hosts)) > 1 or any(map(TORCH.is_on_gpu, parameters))


def _stamps(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [(id(tensor), tensor.data_ptr(), version_of(tensor)) for tensor in tensors]


class OverlappedMix(Combiner):
    """The peers cannot tell an early exchange from a late one, so each rank decides by itself."""

    def __init__(self, cast: Codec | None = None) -> None:
        self.cast, self._stage = cast, _Stage.WARMING_UP
        self._forget()

    def _forget(self) -> None:
        self.is_started = False
        #: What `start` saw.
        self._stamps: list[tuple[int, int, int]] = []
        self._edges: object = None
        self._copies: list[Tensor] = []
        #: The exchange in flight, or why the engine has refused it.
        self._early: Finish | ValueError | None = None

    def start(self, step: Step) -> None:
        parameters = step.trainable()
        # A frozen module's forward pass serves another optimizer, or its gradients are leftovers.
        if not parameters or not all(map(attrgetter("requires_grad"), parameters)):
            return
        self.is_started, self._edges = True, self.gossip.routing.fingerprint(step.round)
        if self._stage in (_Stage.REHEARSING, _Stage.ON):
            self._stamps = _stamps(parameters)
        if self._stage is _Stage.REHEARSING:
            # Writes through `.data`, and those of fused optimizers, leave the stamps as they are.
            self._copies = [p.detach().clone() for p in parameters]
        if self._stage is not _Stage.ON or not step.communicates or cannot_overlap(parameters[0]):
            return
        # Ignore errors: the cause is either gone by the time of `combine`, or raises there.
        with suppress(TypeError, ValueError, RuntimeError):
            begin = self.gossip.prepare_early_mix(parameters)
            try:
                self._early = begin()
            except ValueError as error:
                self._early = error

    def combine(self, step: Step) -> None:
        parameters = step.trainable()
        if not (self.is_started and self._finish(step, parameters)) and step.communicates:
            self.gossip.mix("", parameters)

    def combine_later(self, step: Step) -> None:
        if self.is_started or not (step.communicates and (stages := step.stages())):
            return self.combine(step)
        with self.gossip.routing.rejecting(it.name for stage in stages for it in stage.buckets):
            start = self.gossip.prepare_stage_mix()
        mixes: list[tuple[Bucket, Finish]] = []
        with ExitStack() as stack:
            stack.callback(arrivals.expect, mixes)
            # Every stage makes its calls even if one is refused, so that the next mix matches.
            for stage in reversed(stages):
                stack.callback(lambda it: mixes.extend(start(it)), stage)

    def _finish(self, step: Step, parameters: Sequence[Tensor]) -> bool:
        """Decide if later exchanges may start early. If this one did, finish it and return true."""
        early, has_same_edges = self._early, True
        if self._stage is _Stage.WARMING_UP:
            self._stage = _Stage.REHEARSING if _is_wanted(step.group, parameters) else _Stage.OFF
        elif self._stamps:
            has_same_edges = self._edges == self.gossip.routing.fingerprint(step.round)
            is_safe = has_same_edges and self._stamps == _stamps(parameters)
            is_safe = is_safe and all(map(torch.equal, parameters, self._copies))
            self._stage = _Stage.ON if is_safe else _Stage.OFF
        self._forget()
        if early is None:
            return False
        if isinstance(early, ValueError):
            raise early
        early()
        if not has_same_edges:
            warn(
                "the gossip weights changed after the forward pass that began this exchange, so it "
                "used the old ones; later exchanges wait for step()"
            )
        return True
