"""The inner step of push-sum, in which each rank's parameters carry a weight."""

from collections.abc import Iterable

from torch import Tensor

from bluefog.torch._step.step import Step

#: The least weight by which a step is ever divided.
LEAST_WEIGHT = 2**-10


def adapt_weighted(step: Step, weights: Iterable[tuple[Tensor, float]], is_steady: bool) -> None:
    """Take the inner step, and divide each parameter's movement by its push-sum weight.

    A rank's weight can fall to almost 0 if it runs ahead (not `is_steady`), or if ranks in `join`
    disconnect the graph. In those cases the factor 1 / weight is capped at 2.
    """
    least = LEAST_WEIGHT if is_steady and not step.draining_ranks() else 0.5
    starts = [(x, x.clone(), max(weight, least)) for x, weight in weights if weight != 1]
    step.adapt()
    for x, start, weight in starts:
        x.lerp_(start, 1 - 1 / weight)
