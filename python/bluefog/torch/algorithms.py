"""The algorithms of `GossipOptimizer`. Each is a recipe around the user's own optimizer.

In the equations x is a rank's parameters, W the round's weights, and adapt the inner step.
"""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from bluefog.torch._gradients import GradientMean, mean_loss
from bluefog.torch._hooks import at_end_of_backward
from bluefog.torch._step import Step

__all__ = [
    "ALGORITHMS",
    "AdaptThenCombine",
    "AdaptWithCombine",
    "Algorithm",
    "GradientAllreduce",
    "Step",
]


class Algorithm(ABC):
    """A recipe, for one optimizer. `step` must give the result whether or not a hook has run."""

    _is_taken = False

    @abstractmethod
    def step(self, step: Step) -> None:
        """The body of `optimizer.step()`."""

    def begin(self, step: Step) -> None:
        """The optimizer has been made."""

    def before_forward(self, step: Step) -> None:
        """A forward pass that leads to an exchange is about to run."""

    def after_gradient(self, step: Step, parameter: Tensor) -> None:
        """Such a pass has added to a gradient. Called only if `after_backward` is overridden."""

    def after_backward(self, step: Step) -> None:
        """Such a pass has ended."""

    def state_dict(self) -> dict[str, Any]:
        """What to add to the optimizer's state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that back. The state may come from another algorithm."""

    def overrides(self, hook: str) -> bool:
        """Hooks cost time, so only those in use are installed."""
        return getattr(type(self), hook) is not getattr(Algorithm, hook)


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


class GradientAllreduce(Algorithm):
    """adapt(x) with the mean of all ranks' gradients, as under DDP. The mean is there when
    backward returns, so clipping and `GradScaler` see it. A closure's loss is averaged too."""

    def __init__(self) -> None:
        self._mean: GradientMean | None = None
        self._is_checked = False
        self._averaged: Step | None = None

    def _current_mean(self, step: Step) -> GradientMean:
        if self._mean is None or not (
            self._is_checked or self._mean.buckets.hold(step.parameters())
        ):
            self._mean = GradientMean(step.name, step.parameters())
        self._is_checked = True
        return self._mean

    def after_gradient(self, step: Step, parameter: Tensor) -> None:
        self._current_mean(step).note(parameter)

    def _send(self, step: Step) -> Callable[[], None]:
        mean = self._current_mean(step)
        self._is_checked, self._averaged = False, step
        return partial(mean.finish, *mean.send_rest())

    def after_backward(self, step: Step) -> None:
        # All optimizers send before any waits, since the ranks may reach them in different orders.
        at_end_of_backward(self._send(step))

    def _ensure_mean(self, step: Step) -> None:
        """For a rank on which backward has not run, or has reached none of the parameters."""
        if step.is_due and self._averaged is not step:
            self._send(step)()

    def _evaluate(self, step: Step, closure: Callable[[], Any]) -> Any:
        """LBFGS must see one loss on all ranks, to call the closure equally often on each."""
        self._averaged = None
        loss = closure()
        self._ensure_mean(step)
        return mean_loss(loss, step.name) if step.is_due else loss

    def step(self, step: Step) -> None:
        if step.closure:
            step.closure = partial(self._evaluate, step, step.closure)
        else:
            self._ensure_mean(step)
        step.adapt()


ALGORITHMS: dict[str, type[Algorithm]] = {
    "adapt_then_combine": AdaptThenCombine,
    "adapt_with_combine": AdaptWithCombine,
    "gradient_allreduce": GradientAllreduce,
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
