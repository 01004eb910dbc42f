"""Decentralized SGD, in its two orders."""

from bluefog.torch._step import Step
from bluefog.torch.algorithms._base import Algorithm


class AdaptThenCombine(Algorithm):
    """x <- W adapt(x). It holds up best when the ranks see different data, and needs no memory."""

    def step(self, step: Step) -> None:
        step.adapt()
        step.combine()


class AdaptWithCombine(Algorithm):
    """x <- adapt(W x), with the gradient taken at x. The exchange overlaps forward and backward,
    at the cost of one copy of the parameters."""

    def before_forward(self, step: Step) -> None:
        step.start_combining()

    def step(self, step: Step) -> None:
        step.evaluate()
        step.combine()
        step.adapt()
