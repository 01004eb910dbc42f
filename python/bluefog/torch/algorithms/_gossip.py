"""Plain gossip, which mixes before or after the inner step, and its variants."""

from dataclasses import dataclass

from bluefog._arguments import as_count
from bluefog._gossip.needs import Drift, Needs
from bluefog.torch._step.step import Step
from bluefog.torch.algorithms._base import Algorithm


class AdaptThenCombine(Algorithm):
    """x <- W adapt(x). With SGD it needs no extra memory."""

    only_mixes = True
    drift = Drift.IF_ADAPTIVE

    def step(self, step: Step) -> None:
        step.adapt()
        step.combine()


class DriftCorrected(AdaptThenCombine):
    """x <- W adapt(x), where adapt gets an estimate of the mean gradient of all ranks in place of
    this rank's own. It holds up best when the ranks see different data, and it takes the learning
    rate that suits DDP."""

    only_mixes = True
    drift = Drift.ALWAYS


class AdaptWithCombine(Algorithm):
    """x <- adapt(W x), with the gradient taken at x. The exchange overlaps forward and backward,
    at the cost of two copies of the parameters. With SGD on data that differ between the ranks, it
    needs `drift_correction=True`."""

    only_mixes = True
    drift = Drift.IF_ADAPTIVE

    def before_forward(self, step: Step) -> None:
        step.start_combining()

    def step(self, step: Step) -> None:
        step.evaluate()
        step.combine()
        step.adapt()


@dataclass
class PeriodicGlobalAveraging(Algorithm):
    """Adapt-then-combine in which every `period`th exchange is an allreduce, arXiv 2105.09080.

    The allreduce connects the ranks by itself, so the graph need not be connected.
    """

    period: int = 8

    needs = Needs.AVERAGES
    only_mixes = True
    drift = Drift.IF_ADAPTIVE

    def __post_init__(self) -> None:
        self.period = as_count("period", self.period)

    def step(self, step: Step) -> None:
        step.adapt()
        if (step.round + 1) % self.period:
            step.combine()
        else:
            step.average()
