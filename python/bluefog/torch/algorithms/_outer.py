"""DiLoCo and NoLoCo: many local steps from a saved x, the *anchor* z, then one outer step on z."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from bluefog._arguments import as_count, as_number
from bluefog._gossip.needs import Drift, Needs
from bluefog.topology import Schedule, random_matching
from bluefog.torch._step.step import Step
from bluefog.torch.algorithms._base import Algorithm, Change
from bluefog.torch.compression import Cast

#: A first round of more steps than this also mixes x after steps 1, 2, 4, 8 and so on.
_SHORT_ROUND = 10


@dataclass
class _Outer(Algorithm):
    inner_steps: int = 50
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    drift = Drift.IF_ADAPTIVE

    def __post_init__(self) -> None:
        self.inner_steps = as_count("inner_steps", self.inner_steps)
        self.outer_lr = as_number("outer_lr", self.outer_lr, "(0, inf)")
        self.outer_momentum = as_number("outer_momentum", self.outer_momentum, "[0, 1)")

    def step(self, step: Step) -> None:
        step.evaluate()
        xs, anchors = step.parameters(), step.state("anchor", torch.clone)
        lasts = step.state("last", torch.clone, precise=False)
        # What the program has done to x since the last step, such as a load, is no progress.
        for x, z, last in zip(xs, anchors, lasts, strict=True):
            z.add_(x.to(z.dtype) - last)
            last.copy_(x)
        try:
            step.adapt()
            if step.is_due:
                self._outer_step(step, anchors, step.state("momentum"))
            elif self._warms_up(step):
                self._warm_up(step)
        finally:
            for x, last in zip(xs, lasts, strict=True):
                last.copy_(x)

    def on_change(self, step: Step, change: Change) -> None:
        # Taking the mean keeps the ranks' progress, so it must not move the anchors.
        if change is Change.MEAN:
            step.forget("last")

    def _warms_up(self, step: Step) -> bool:
        """Whether to mix early, so that a run that ends in its first round has still mixed."""
        is_long = self.inner_steps > _SHORT_ROUND
        has_doubled = step.passes.bit_length() > step.earlier_passes.bit_length()
        return is_long and step.round == 0 and has_doubled

    @abstractmethod
    def _warm_up(self, step: Step) -> None: ...

    @abstractmethod
    def _outer_step(self, step: Step, anchors: list[Tensor], momenta: list[Tensor]) -> None: ...


@dataclass
class DiLoCo(_Outer):
    """After `inner_steps` steps, Nesterov's SGD moves z, with z - mean(x) as its gradient, and all
    ranks go on from z. The mean is an allreduce. arXiv 2311.08105."""

    needs = Needs.NOTHING
    compressions = ()
    uses_topology = False

    def _warm_up(self, step: Step) -> None:
        with step.out_of_turn(0):
            step.average()

    def _outer_step(self, step: Step, anchors: list[Tensor], momenta: list[Tensor]) -> None:
        if step.has_regrouped():
            step.average("anchor", anchors)
            if step.round:
                step.average("momentum", momenta)
        step.average()
        for x, z, m in zip(step.parameters(), anchors, momenta, strict=True):
            gradient = z - x
            m.mul_(self.outer_momentum).add_(gradient)
            x.copy_(z.sub_(gradient.add_(m, alpha=self.outer_momentum), alpha=self.outer_lr))


@dataclass
class NoLoCo(_Outer):
    """After `inner_steps` steps, m <- outer_momentum m + outer_lr (W x - z) and z <- z + m, and the
    rank goes on from its own z. By default W pairs the ranks at random. arXiv 2506.10911.

    One peer in many steps is too few if the ranks' data differ much.
    """

    outer_momentum: float = 0.5

    #: On a directed graph the momentum can make the ranks swing apart.
    needs = Algorithm.needs | Needs.SYMMETRIC
    compressions = (Cast,)

    def default_topology(self, size: int) -> Schedule:
        return random_matching(size)

    def _warm_up(self, step: Step) -> None:
        with step.out_of_turn(step.passes.bit_length()):
            step.combine()

    def _outer_step(self, step: Step, anchors: list[Tensor], momenta: list[Tensor]) -> None:
        step.combine()
        for x, z, m in zip(step.parameters(), anchors, momenta, strict=True):
            m.mul_(self.outer_momentum).add_(x - z, alpha=self.outer_lr)
            x.copy_(z.add_(m))
