"""Averages the gradients over all ranks, as DDP does."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bluefog._gossip.needs import Needs
from bluefog.torch._step.gradient_mean import GradientMean
from bluefog.torch._step.step import Step
from bluefog.torch._tensors.private_api import at_end_of_backward
from bluefog.torch.algorithms._base import Algorithm, Change


class GradientAllreduce(Algorithm):
    """adapt(x) with the mean of all ranks' gradients, as under DDP. The mean is there when
    backward returns, so clipping and `GradScaler` see it. A closure's loss is averaged too."""

    needs = Needs.NOTHING
    compressions = ()
    uses_topology = False
    keeps_replicas = True

    def __init__(self) -> None:
        self._reset()

    def on_change(self, step: Step, change: Change) -> None:
        self._reset()

    def _reset(self) -> None:
        self._mean: GradientMean | None = None
        self._is_checked = False
        self._averaged: Step | None = None

    def _current_mean(self, step: Step) -> GradientMean:
        if self._mean is None or not (
            self._is_checked or self._mean.buckets.hold(step.trainable())
        ):
            self._mean = step.gradient_mean()
        self._is_checked = True
        return self._mean

    def after_gradient(self, step: Step, parameter: Tensor) -> None:
        self._current_mean(step).note(parameter)

    def _send(self, step: Step) -> Callable[[], None]:
        mean = self._current_mean(step)
        self._is_checked, self._averaged = False, step
        sent = mean.send_rest()

        def finish() -> None:
            origin = mean.finish(*sent)
            step.spoilt_by = step.spoilt_by or origin

        return finish

    def after_backward(self, step: Step) -> None:
        # All optimizers send before any waits, since the ranks may reach them in different orders.
        at_end_of_backward(self._send(step))

    def _ensure_mean(self, step: Step) -> None:
        """For a rank on which backward has not run, or has reached none of the parameters."""
        if step.is_due and (self._averaged is not step or step.ends_muted):
            self._send(step)()

    def _evaluate(self, step: Step, closure: Callable[[], Any]) -> Any:
        """LBFGS must see one loss on all ranks, to call the closure equally often on each."""
        self._averaged = None
        loss = closure()
        self._ensure_mean(step)
        return _mean_loss(step, loss) if step.is_due else loss

    def step(self, step: Step) -> None:
        if step.communicates and step.closure:
            step.closure = partial(self._evaluate, step, step.closure)
        elif step.communicates:
            self._ensure_mean(step)
        step.adapt()


def _mean_loss(step: Step, loss: Any) -> Any:
    """The mean of what the ranks' closures returned. What is not one number stays as it is."""
    is_number = loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, Real)
    value = float(loss.detach() if isinstance(loss, Tensor) else loss) if is_number else 0.0
    pair = torch.tensor([value, is_number], dtype=torch.float64, device="cpu")
    total, count = step.group.allreduce_(pair, average=False, name=f"{step.name}.loss").tolist()
    if not is_number:
        return loss
    return torch.full_like(loss, total / count) if isinstance(loss, Tensor) else total / count
