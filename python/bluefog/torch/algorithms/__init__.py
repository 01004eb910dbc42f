"""The algorithms of `GossipOptimizer`. Each is a recipe around the user's own optimizer.

In the equations x is a rank's parameters, W the round's weights, and adapt the inner step.
"""

import difflib

from bluefog.torch._step import Step
from bluefog.torch.algorithms._asynchronous import PullGet, PushSum, WinPut
from bluefog.torch.algorithms._base import Algorithm
from bluefog.torch.algorithms._gossip import AdaptThenCombine, AdaptWithCombine
from bluefog.torch.algorithms._gradient_allreduce import GradientAllreduce

__all__ = [
    "ALGORITHMS",
    "AdaptThenCombine",
    "AdaptWithCombine",
    "Algorithm",
    "GradientAllreduce",
    "PullGet",
    "PushSum",
    "Step",
    "WinPut",
]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "adapt_then_combine": AdaptThenCombine,
    "adapt_with_combine": AdaptWithCombine,
    "gradient_allreduce": GradientAllreduce,
    "win_put": WinPut,
    "pull_get": PullGet,
    "push_sum": PushSum,
}


def as_algorithm(algorithm: str | Algorithm) -> Algorithm:
    """The algorithm for one new optimizer."""
    if isinstance(algorithm, Algorithm):
        if algorithm._is_taken:
            raise ValueError(
                f"this {type(algorithm).__name__} serves another optimizer; make a new one"
            )
        algorithm._is_taken = True
        return algorithm
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or an Algorithm, not {algorithm!r}")
    if algorithm not in ALGORITHMS:
        guesses = difflib.get_close_matches(algorithm, ALGORITHMS, n=1)
        hint = (
            f"did you mean {guesses[0]!r}?" if guesses else f"choose from {', '.join(ALGORITHMS)}"
        )
        raise ValueError(f"there is no algorithm {algorithm!r}; {hint}")
    return ALGORITHMS[algorithm]()
