"""Stochastic gradient push, for directed graphs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bluefog._arguments import as_count
from bluefog._gossip.needs import Drift, Needs
from bluefog._gossip.swap import Difference
from bluefog.torch._step.step import Step
from bluefog.torch._tensors.norms import Writes
from bluefog.torch.algorithms._base import Algorithm, Change
from bluefog.torch.algorithms._weighted import adapt_weighted
from bluefog.torch.compression import Cast


@dataclass
class StochasticGradientPush(Algorithm):
    """Each rank has a weight w, at first 1. The inner step moves w x; the rank then gives shares of
    (w x, w) to its out-neighbours, adds those it gets, and goes on from the ratio.

    The shares are the graph's weights where those add up to 1 at the sender, and otherwise equal.
    See arXiv 1811.10792.

    Args:
        delay: For how many rounds shares travel while the ranks compute.
    """

    delay: int = 0

    needs = Needs.SHARES | Needs.CONNECTED
    compressions = (Cast,)
    drift = Drift.IF_ADAPTIVE

    def __post_init__(self) -> None:
        self.delay = as_count("delay", self.delay, least=0)
        self._reset()

    def on_change(self, step: Step, change: Change) -> None:
        self._reset()

    def _reset(self) -> None:
        self._weight, self._is_loaded = 1.0, False
        #: Each round in flight has a slot, whose state holds the x that was sent. Calling its entry
        #: in `_landings` overwrites that with the received mean, whose weight goes in `_arrived`.
        self._landings: dict[int, Callable[[], float]] = {}
        self._arrived: dict[int, float] = {}
        #: The ids of the parameters that each slot was last filled for.
        self._members: dict[int, list[int]] = {}
        self._writes = Writes()

    def _slot(self, step: Step, slot: int) -> list[Tensor]:
        return step.state(f"slot{slot}", torch.clone, precise=False)

    def step(self, step: Step) -> None:
        step.evaluate()
        if self.delay:
            self._overwrite_shares(step, set(self._writes.find(step.parameters())))
        self._adapt_and_push(step)
        if self.delay:
            self._writes.note(step.parameters())

    def _overwrite_shares(self, step: Step, written: set[Tensor]) -> None:
        """Overwrite the shares in flight with what the program has written to these parameters."""
        for slot in (*self._landings, *self._arrived) if written else ():
            self._land(slot)
            for x, mean in zip(step.parameters(), self._slot(step, slot), strict=True):
                if x in written:
                    mean.copy_(x)

    def _adapt_and_push(self, step: Step) -> None:
        if self._is_loaded and step.communicates:
            self._normalize(step)
        adapt_weighted(step, self.weights(step), is_steady=True)
        if not step.is_due or not step.communicates:
            return
        self._push(step, step.round % (self.delay + 1))
        slot = (step.round + 1) % (self.delay + 1)
        self._land(slot)
        if weight := self._arrived.pop(slot, 0.0):
            self._weight += weight
            for x, mean in zip(step.parameters(), self._slot(step, slot), strict=True):
                x.lerp_(mean, weight / self._weight)

    def _normalize(self, step: Step) -> None:
        """Rescale the weights to a mean of 1, in case all ranks have loaded one rank's w."""
        held = np.array([self._weight + sum(self._arrived.values())])
        self._is_loaded, mean = False, step.group.allreduce(held, name=f"{step.name}.weight").item()
        if mean and abs(mean - 1) > 1e-6:
            self._weight /= mean
            self._arrived = {slot: weight / mean for slot, weight in self._arrived.items()}

    def _push(self, step: Step, slot: int) -> None:
        if self._members.get(slot) != (members := list(map(id, step.parameters()))):
            # Otherwise a parameter that was frozen would later be mixed with its old value.
            step.forget(f"slot{slot}")
            self._members[slot] = members
        sent = self._slot(step, slot)
        for copy, x in zip(sent, step.parameters(), strict=True):
            copy.copy_(x)
        differences = step.start_differences(f"slot{slot}", sent)
        own, sources, destinations = step.edges()
        parts = [own, *dict(destinations).values()]
        is_even = own <= 0 or min(parts) < 0 or abs(sum(parts) - 1) > 1e-6
        unit = self._weight / (len(parts) if is_even else sum(parts))
        given = {rank: unit * (1 if is_even else weight) for rank, weight in destinations}
        self._weight = unit * (1 if is_even else own)
        # The destinations answer too, so that an absent one's share can be taken back.
        peers, note = sorted(dict(sources) | given), np.array([[step.group.rank, unit, is_even]])
        notes = step.group.neighbor_allgather_nonblocking(
            note, src_ranks=peers, dst_ranks=peers, name=f"{step.name}.shares"
        )
        self._landings[slot] = lambda: _landed(sent, given, differences(), notes.wait().tolist())

    def _land(self, slot: int) -> None:
        if landing := self._landings.pop(slot, None):
            self._arrived[slot] = landing()

    def weights(self, step: Step) -> Iterable[tuple[Tensor, float]]:
        return [(x, self._weight) for x in step.parameters()]

    def shares(self, step: Step) -> Iterator[tuple[Tensor, Tensor, float]]:
        for slot, weight in self.state_dict()["arrived"].items():
            pairs = zip(step.parameters(), self._slot(step, slot), strict=True)
            yield from ((x, values, weight) for x, values in pairs if weight)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        for slot in list(self._landings):
            self._land(slot)
        return {
            "w": self._weight,
            "delay": self.delay,
            "arrived": dict(sorted(self._arrived.items())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weight = state.get("w", 1.0)
        arrived = state["arrived"] if state.get("delay") == self.delay else {}
        if not all(0 <= w < math.inf for w in (weight, *arrived.values())):
            raise ValueError(f"weights must be finite and not negative, not {weight} and {arrived}")
        self._weight, self._landings, self._arrived = weight, {}, dict(arrived)
        self._members, self._is_loaded, self._writes = {}, True, Writes(is_resumed=True)


def _landed(
    sent: Sequence[Tensor],
    given: dict[int, float],
    differences: Sequence[Difference],
    notes: list[list[float]],
) -> float:
    """Make `sent` the mean of the shares that have come, or come back. Returns their weight."""
    present = {int(rank): (unit, is_even) for rank, unit, is_even in notes}
    shares = [
        (present[rank][0] * (1 if present[rank][1] else weight), tensors)
        for rank, weight, tensors in differences
        if rank in present
    ]
    returned = sum(share for rank, share in given.items() if rank not in present)
    total = returned + sum(share for share, _ in shares)
    for share, tensors in shares if total else ():
        for mean, difference in zip(sent, tensors, strict=True):
            mean.add_(difference, alpha=share / total)
    return total
