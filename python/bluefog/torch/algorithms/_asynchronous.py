"""Algorithms on windows, in which no rank waits for another.

Each takes the inner step, moves parameters to or from the neighbours of a static graph, and mixes
with whatever has arrived. With `optimizer.force_barrier = True` the ranks keep in step instead,
which makes a run repeatable.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from bluefog._arguments import as_weight
from bluefog._gossip.needs import Drift, Needs
from bluefog._gossip.windows import BucketWindows
from bluefog._group.neighbourhood import Edges
from bluefog.topology import Schedule, symmetric_exponential
from bluefog.torch._step.step import Step
from bluefog.torch._tensors.norms import Writes, length
from bluefog.torch.algorithms._base import Algorithm, Change
from bluefog.torch.algorithms._weighted import LEAST_WEIGHT, adapt_weighted


class _OnWindows(Algorithm):
    compressions = ()
    #: Drift correction would wait for the neighbours.
    drift = Drift.IMPOSSIBLE
    #: Whether the inner step comes last, as in Bluefog's wrappers. The next gradient is then taken
    #: after an unmixed step, which does much harm where the ranks' data differ.
    mixes_first = False
    #: Whether neighbours read this rank's parameters, rather than being sent them.
    _is_read = False
    _windows: BucketWindows

    def __init__(self, window_prefix: str | None = None) -> None:
        """`window_prefix` is a prefix for the windows' names."""
        self._prefix = f"{window_prefix}." if window_prefix else ""
        self._writes = Writes()

    @abstractmethod
    def _transfer(self, step: Step) -> None: ...

    def _update(self, step: Step) -> None:
        self._windows.mix()

    def _drop_slots(self, written: list[Tensor]) -> None:
        """What the neighbours have sent so far must not undo the write of these parameters."""
        self._windows.ignore_slots(written)

    def _adapt(self, step: Step) -> None:
        step.adapt()

    def default_topology(self, size: int) -> Schedule:
        # With no drift correction, only fast mixing keeps the ranks together.
        return symmetric_exponential(size, base=2)

    def check(self, step: Step) -> None:
        step.require_static_graph()

    def begin(self, step: Step) -> None:
        self._windows = step.windows(self._prefix, is_first=True)

    def end(self, step: Step) -> None:
        self._windows.free()

    def on_change(self, step: Step, change: Change) -> None:
        if change in (Change.PARAMETERS, Change.MEAN):
            self._windows.free(is_idle=change is Change.MEAN)
            step.windows(self._prefix)
            self._writes = Writes(is_resumed=True)

    def _meet(self, step: Step) -> None:
        if step.optimizer.force_barrier:
            step.barrier()

    def _mix(self, step: Step) -> None:
        if step.is_due and step.communicates:
            step.has_combined = True
            step.windows(self._prefix).load(publish=self._is_read)
            self._meet(step)
            self._transfer(step)
            self._meet(step)
            self._update(step)

    def step(self, step: Step) -> None:
        step.evaluate()
        if (written := self._writes.find(step.parameters())) and self._windows.are_open:
            self._drop_slots(written)
        if self.mixes_first:
            self._mix(step)
            self._adapt(step)
        else:
            self._adapt(step)
            self._mix(step)
        self._writes.note(step.parameters())


class _Averaging(_OnWindows):
    #: Whether the optimizer's weights may scale what is sent, as in Bluefog's wrappers.
    takes_factors = False

    def _edges(self, step: Step, argument: str, incoming: bool) -> Edges:
        edges = self._windows.topology.subset(getattr(step.optimizer, argument), argument, incoming)
        if not self.takes_factors and any(factor != 1 for _, factor in edges):
            raise ValueError(
                f"{argument} has factors on top of the graph's weights, so {dict(edges)} would "
                "scale the model in every step; list the ranks, or give each the factor 1"
            )
        return edges


class WinPut(_Averaging):
    """adapt; put x at the out-neighbours, or those of `optimizer.dst_weights`; x <- W x, with the
    latest x that has come from each in-neighbour. It suits only ranks whose data are alike."""

    def _transfer(self, step: Step) -> None:
        self._windows.put(self._edges(step, "dst_weights", incoming=False))


class PullGet(_Averaging):
    """adapt; get x from the in-neighbours, or those of `optimizer.src_weights`; x <- W x. A
    neighbour in mid-step gives some elements from before that step and some from after."""

    _is_read = True

    def _transfer(self, step: Step) -> None:
        self._windows.get(self._edges(step, "src_weights", incoming=True))

    def _update(self, step: Step) -> None:
        """A neighbour may have been read after its step has made a NaN, and before it noticed."""
        xs = step.parameters()
        earlier = [x.clone() for x in xs]
        super()._update(step)
        if math.isinf(length(xs)):
            for x, own in zip(xs, earlier, strict=True):
                x.copy_(x.where(x.isfinite(), own))


class PushSum(_OnWindows):
    """Each rank has a weight p. It gives shares of (p x, p) to its out-neighbours, adds those that
    have come, and goes on from the ratio: x <- sum(p x) / sum(p). The inner step moves p x, so
    that each rank's data counts alike on any strongly connected graph. The shares are
    `optimizer.self_weight` and `dst_weights`; by default equal."""

    needs = Needs.SHARES | Needs.CONNECTED

    def _transfer(self, step: Step) -> None:
        given, kept = step.optimizer.dst_weights, step.optimizer.self_weight
        shares = self._windows.topology.subset(given, "dst_weights", incoming=False)
        own = None if kept is None else as_weight(kept, "self_weight")
        if not isinstance(given, Mapping):
            rest = len(shares) / (len(shares) + 1) if own is None else 1 - own
            shares = [(rank, rest / len(shares)) for rank, _ in shares]
        if own is None:
            own = 1 - sum(share for _, share in shares)
        parts = [own, *(share for _, share in shares)]
        if min(parts) < -1e-9 or abs(sum(parts) - 1) > 1e-6:
            raise ValueError(
                "push-sum needs shares of 0 or more that add up to 1, "
                f"but keeps {own} and gives {dict(shares)}"
            )
        # A rank whose p is tiny sends nothing until it receives more, so p x never underflows.
        self._windows.give(own, shares, LEAST_WEIGHT)

    def _update(self, step: Step) -> None:
        self._windows.collect()

    def _adapt(self, step: Step) -> None:
        adapt_weighted(step, self.weights(step), is_steady=step.optimizer.force_barrier)

    def _drop_slots(self, written: list[Tensor]) -> None:
        """Collect the slots' weight p, but keep the values that the program has written."""
        values = [(x, x.clone()) for x in written]
        self._windows.load(publish=False)
        self._windows.collect()
        for x, value in values:
            x.copy_(value)

    @torch.no_grad()
    def settle(self, step: Step) -> None:
        if self._windows.are_open:
            self._drop_slots(self._writes.find(step.parameters()))
            self._writes.note(step.parameters())

    def on_change(self, step: Step, change: Change) -> None:
        super().on_change(step, change)
        if change is Change.MEMBERS:
            self.settle(step)
            self._windows.set_weights(1.0 for _ in self._windows.weights())

    def weights(self, step: Step) -> Iterable[tuple[Tensor, float]]:
        return self._windows.weighted_tensors()

    def shares(self, step: Step) -> Iterable[tuple[Tensor, Tensor, float]]:
        return self._windows.shares() if self._windows.are_open else ()

    def state_dict(self) -> dict[str, Any]:
        return {"p": self._windows.weights()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights = state.get("p", ())
        if not all(0 <= p < math.inf for p in weights):
            raise ValueError(f"push-sum's weights must be finite and not negative, not {weights}")
        self._windows.set_weights(weights)
