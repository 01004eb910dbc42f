"""The inner step of push-sum, in which each rank's parameters carry a weight."""

from collections.abc import Iterable

from torch import Tensor

from bluefog.torch._step.step import Step

#: The least weight by which a step is ever divided.
LEAST_WEIGHT = 2**-10


def adapt_weighted(step: Step, weights: Iterable[tuple[Tensor, float]], is_steady: bool) -> None:
    """The inner step, moving each parameter times its weight.

    A rank can lose all its weight if it runs ahead, or if those that still work are not strongly
    connected. Where that may be, a step is at most doubled.
    """
    least = LEAST_WEIGHT if is_steady and not step.group.job.joined() else 0.5
    starts = [(x, x.clone(), max(weight, least)) for x, weight in weights if weight != 1]
    step.adapt()
    for x, start, weight in starts:
        x.lerp_(start, 1 - 1 / weight)
