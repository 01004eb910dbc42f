"""Gossip for slow links, at a bit for each parameter. docs/slow-links.md explains the method."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bluefog._gossip.needs import Needs
from bluefog.topology import base_k
from bluefog.torch._step.gain import sample_all
from bluefog.torch._step.slopes import Slopes
from bluefog.torch._step.step import Step
from bluefog.torch._tensors.norms import Writes, lengths
from bluefog.torch.algorithms._base import Algorithm, Change

#: How much of a pull, in the gradient's units, stays in the correction.
_LASTING = 0.1
#: How much more of it the next gradient gets.
_ONCE = 0.3


class OneBitGossip(Algorithm):
    """x <- adapt(x + d). Then the signs of x, as it should be a step later, travel to one peer
    during the next forward and backward pass, and give the next pull d towards that peer.

    It sends a thirtieth of a float32 model in a step, and is made for Adam or Muon on text. The
    pulls also correct drift, but too roughly for ranks that each see only a few classes.
    """

    needs = Algorithm.needs | Needs.SYMMETRIC
    compressions = ()

    def check(self, step: Step) -> None:
        if step.topology != base_k(step.group.size):
            raise ValueError(
                f"OneBitGossip runs only on base_k(n), and not on {step.topology!r}; leave the "
                "topology out, or use compression='sign' on a static graph"
            )

    def begin(self, step: Step) -> None:
        self._exchange, self._writes = step.one_bit_exchange(), Writes()
        #: The ids of the parameters in the last step. None before the first, and after a load.
        self._members: list[int] | None = None

    def step(self, step: Step) -> None:
        step.evaluate()
        if not step.communicates or (step.group.size == 1 and not step.group.may_grow):
            return step.adapt()
        exchange, xs = self._exchange, step.parameters()
        self._follow_program(step)
        pushes = self._pull(step) if step.is_due else {}
        buffers = step.state("pull") if step.is_due else []
        for buffer, x in zip(buffers, xs, strict=False):
            buffer.copy_(x)
        sizes: dict[Tensor, float] = {}
        with exchange.gain.applied():
            step.adapt(partial(self._slopes, step, pushes, sizes))
        if step.is_due:
            step.has_combined = True
            for buffer, x in zip(buffers, xs, strict=True):
                torch.sub(x, buffer, out=buffer)
            exchange.start(step, buffers, [sizes.get(x, 0.0) for x in xs])
        self._writes.note(xs)

    def _follow_program(self, step: Step) -> None:
        """Notice if it has written to the parameters, or trains other ones."""
        members, self._members = self._members, list(map(id, step.parameters()))
        is_changed = members != self._members if members else not step.has_state("pull")
        self._exchange.must_restart |= is_changed
        self._exchange.follow_writes(step, self._writes.find(step.parameters()))

    def _pull(self, step: Step) -> Slopes:
        """Add the pulls to x and c. Returns them in the gradient's units."""
        exchange, xs = self._exchange, step.parameters()
        exchange.land()
        exchange.follow_job()
        if exchange.must_restart or len(exchange.scales or xs) != len(xs):
            exchange.restart(step)
        scales, exchange.scales = exchange.scales, None
        rising = {x for it in step.param_groups() if it.get("maximize") for x in it["params"]}
        pushes, rows = {}, zip(xs, step.state("pull"), step.state("correction"), strict=True)
        for (x, pull, c), scale in zip(rows, scales or (), strict=False):
            x.add_(pull)
            push = pull * (scale if x in rising else -scale)
            c.add_(push, alpha=_LASTING)
            pushes[x] = push
        if exchange.has_new_epoch:
            exchange.has_new_epoch = False
            step.forget("correction")
        return pushes

    def _slopes(self, step: Step, pushes: Slopes, sizes: dict[Tensor, float]) -> Slopes:
        """What to add to the gradients. It also measures them, and fills `sizes`."""
        held = {x for group in step.param_groups() for x in group["params"]}
        pairs = zip(step.parameters(), step.state("correction"), strict=True)
        slopes = {
            x: torch.add(c, pushes.pop(x), alpha=_ONCE) if x in pushes else c.clone()
            for x, c in pairs
            if x in held
        }
        if step.is_due and slopes:
            self._measure(step, slopes, sizes)
        # Skip parameters that no rank seems to use: a zero gradient would still apply decay.
        return {x: slope for x, slope in slopes.items() if x.grad is not None or slope.any()}

    def _measure(self, step: Step, slopes: Slopes, sizes: dict[Tensor, float]) -> None:
        own = {x: x.grad.to_dense() for x in slopes if x.grad is not None}
        given = slopes | {x: slopes[x] + gradient for x, gradient in own.items()}
        # With the corrected gradient's size alone, a correction could feed on itself.
        smaller = np.minimum(lengths(own.values()), lengths(given[x] for x in own))
        sizes.update(zip(own, smaller.tolist(), strict=True))
        gain = self._exchange.gain
        if gain.applies and not step.earlier_passes:
            gain.see(sample_all(list(given.values())))
        else:
            gain.reset()

    def on_change(self, step: Step, change: Change) -> None:
        self._exchange.drop()
        self._exchange.must_restart, self._writes = True, Writes()

    def state_dict(self) -> dict[str, Any]:
        return {"one_bit": self._exchange.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._exchange.load_state_dict(state.get("one_bit"))
        self._members, self._writes = None, Writes(is_resumed=True)
