"""Plain gossip, which mixes before or after the inner step, and its variants."""

from dataclasses import dataclass

from bluefog._arguments import as_count, as_number
from bluefog._gossip.needs import Drift, Needs
from bluefog.torch._step.step import Step
from bluefog.torch.algorithms._base import Algorithm
from bluefog.torch.compression import Cast


class AdaptThenCombine(Algorithm):
    """x <- W adapt(x). With SGD it needs no extra memory.

    Args:
        overlap: Whether `step()` returns before the mix has ended. The first use of each parameter
            then waits for it, so the transfer hides behind the next forward pass. `torch.func`,
            `torch.tensor(p)` and earlier views do not wait; call `optimizer.synchronize()` first.
            With `optimizer.backward_and_step(loss)` it hides behind backward too.
        max_wait: After so many seconds without its peer a rank goes on, and both skip that round.
    """

    only_mixes = True
    drift = Drift.IF_ADAPTIVE
    overlap = False
    max_wait: float | None = None

    def __init__(self, *, overlap: bool = False, max_wait: float | None = None) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        if overlap:
            self.overlap, self.compressions = True, (Cast,)
        if max_wait is not None:
            self.max_wait, self.compressions = as_number("max_wait", max_wait, "(0, inf)"), (Cast,)
            self.needs, self.only_mixes = self.needs | Needs.SYMMETRIC, False

    def check(self, step: Step) -> None:
        if self.max_wait:
            step.require_pairs()

    def steps_in_stages(self) -> bool:
        is_changed = type(self).step is not AdaptThenCombine.step or any(
            map(self.overrides, ("before_forward", "after_backward"))
        )
        return self.overlap and not (self.max_wait or is_changed)

    def step(self, step: Step) -> None:
        if self.max_wait:
            step.skip_late_peer(self.max_wait)
        step.adapt()
        step.combine(waits=not self.overlap)


class DriftCorrected(AdaptThenCombine):
    """x <- W adapt(x), where adapt gets an estimate of the mean gradient of all ranks in place of
    this rank's own. It holds up best when the ranks see different data, and it takes the learning
    rate that suits DDP. It has the arguments of `AdaptThenCombine`."""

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
