"""The *inner* optimizer: the user's own, which `GossipOptimizer` wraps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from bluefog.torch._step.drift import DriftCorrection
from bluefog.torch._step.finite import FiniteCheck
from bluefog.torch._step.inner_state import InnerState
from bluefog.torch._step.parameter_set import ParameterSet
from bluefog.torch._step.slopes import Closure

StepFunction: TypeAlias = Callable[[Optimizer, Tensor, Tensor, dict[str, Any]], object]


@dataclass(eq=False)
class InnerOptimizer:
    """The inner optimizer, and the optional corrections and checks around its step."""

    plain: Optimizer
    #: The `GossipOptimizer` that wraps it.
    wrapper: Optimizer
    parameters: ParameterSet
    state: InnerState | None = None
    drift: DriftCorrection | None = None
    finite: FiniteCheck | None = None
    #: Replaces the step; see `register_step_function`.
    step_function: StepFunction | None = None
    #: The name of the algorithm, if it cannot mix `state`.
    unmixed_by: str | None = None

    def gradients(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
        """Each parameter that has a gradient, with that and its group."""
        for group in self.plain.param_groups:
            yield from ((p, p.grad, group) for p in group["params"] if p.grad is not None)

    def step(
        self,
        parameters: Callable[[], Sequence[Tensor]],
        closure: Closure | None,
        arguments: dict[str, Any],
        with_grad: bool,
    ) -> Any:
        """Returns the loss."""
        if self.state:
            self.state.follow(parameters())
        if self.step_function:
            with torch.enable_grad():
                loss = closure() if closure else None
            for parameter, gradient, group in self.gradients():
                self.step_function(self.wrapper, parameter, gradient, group)
        else:
            with torch.set_grad_enabled(with_grad):
                loss = self.plain.step(*filter(None, [closure]), **arguments)
        if self.state:
            self.state.note_step(parameters())
            # A schedule-free optimizer's `eval` goes by how far its copy is from the parameters.
            if self.unmixed_by and self.state.has_copy and hasattr(self.plain, "eval"):
                raise ValueError(
                    f"{type(self.plain).__name__}.eval() builds the weights from state that "
                    f"{self.unmixed_by} cannot mix; use the default algorithm"
                )
        return loss
