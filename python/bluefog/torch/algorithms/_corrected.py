"""Exact diffusion and gradient tracking, which remove the bias from ranks whose data differ.

Each keeps a correction that adds up to zero over the ranks. When ranks leave it no longer does, so
all drop theirs together, and build them up again.
"""

from bluefog._gossip.needs import Drift, Needs
from bluefog.topology import Schedule, symmetric_exponential
from bluefog.torch._step.step import Step
from bluefog.torch.algorithms._base import Algorithm
from bluefog.torch.compression import Cast


class ExactDiffusion(Algorithm):
    """p = adapt(x); x <- V (p + c); c <- x - p, with V = (I + W) / 2. arXiv 1702.05122.

    c shrinks as the learning rate does.
    """

    needs = Algorithm.needs | Needs.STATIC | Needs.SYMMETRIC
    compressions = (Cast,)
    drift = Drift.IF_ADAPTIVE

    def step(self, step: Step) -> None:
        step.adapt()
        if not step.is_due or not step.communicates:
            return
        xs, rates = step.parameters(), step.learning_rates()
        if step.has_regrouped(learning_rates=rates):
            step.forget("correction")
        corrections = step.strides("correction")
        for x, c, rate in zip(xs, corrections, rates, strict=True):
            x.add_(c, alpha=int(rate > 0))
        for _, weight, differences in step.differences():
            for x, c, rate, difference in zip(xs, corrections, rates, differences, strict=True):
                x.add_(difference, alpha=weight / 2)
                c.add_(difference, alpha=rate and weight / 2)


class GradientTracking(Algorithm):
    """y = W (g + c); c <- y - g; x <- W adapt(x), with y as the gradient. arXiv 1609.05877.

    y tends to the mean gradient of all ranks. It is sent too, which doubles the traffic. If the
    ranks' data differ much, a graph with one peer a round is too sparse; `DriftCorrected` is not.
    """

    needs = Algorithm.needs | Needs.BALANCED
    only_mixes = True
    compressions = (Cast,)

    def default_topology(self, size: int) -> Schedule:
        return symmetric_exponential(size)

    def step(self, step: Step) -> None:
        step.evaluate()
        if step.has_regrouped():
            step.forget("correction")
        held = {p for group in step.param_groups() for p in group["params"]}
        pairs = zip(step.parameters(), step.state("correction"), strict=True)
        corrections = {x: c for x, c in pairs if x in held}
        if step.is_due:
            is_finite = step.unscale()
            gradients = [
                (c, x.grad) for x, c in corrections.items() if is_finite and x.grad is not None
            ]
            for c, g in gradients:
                # A NaN must reach only this rank's own step, which then raises.
                c.add_(g).nan_to_num_(0, 0, 0)
            step.mix("tracker", list(corrections.values()))
            for c, g in gradients:
                c.sub_(g)
        # Skip parameters that no rank seems to use: a zero gradient would still apply decay.
        step.adapt(
            lambda: {x: c.clone() for x, c in corrections.items() if x.grad is not None or c.any()}
        )
        step.combine()
