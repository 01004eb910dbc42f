"""What an algorithm can do in one step of `GossipOptimizer`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bluefog._session import current
from bluefog.torch._buckets import Buckets, EarlyExchange, exchange

if TYPE_CHECKING:
    from bluefog.torch._optimizer import GossipOptimizer


class Step:
    """One step, from the end of the last `optimizer.step()` to the end of the next."""

    def __init__(self, optimizer: GossipOptimizer) -> None:
        self.optimizer = optimizer
        #: Whether this step exchanges, by `num_steps_per_communication`.
        self.is_due = False
        #: The backward runs so far, where they are counted.
        self.backward_runs = 0
        #: What `optimizer.step` was given, and what it will return.
        self.closure: Callable[[], Any] | None = None
        self.arguments: dict[str, Any] = {}
        self.loss: Any = None
        self._early: EarlyExchange | None = None
        self._has_combined = False

    @property
    def name(self) -> str:
        """The optimizer's name, which is the same on every rank."""
        return self.optimizer._name

    def parameters(self) -> list[Tensor]:
        """The parameters that are being trained, each once."""
        return self.optimizer._trainable()

    def buckets(self) -> Buckets:
        """The same, grouped for sending."""
        parameters, optimizer = self.parameters(), self.optimizer
        if optimizer._buckets is None or not optimizer._buckets.hold(parameters):
            optimizer._buckets = Buckets(self.name, parameters)
        return optimizer._buckets

    def evaluate(self) -> None:
        """Run the closure now, if there is one. The inner step's first call then reuses that."""
        if closure := self.closure:
            with torch.enable_grad():
                losses = [closure()]
            self.closure = lambda: losses.pop() if losses else closure()

    def adapt(self) -> None:
        """Take the inner optimizer's step, unless `GradScaler` has found an overflow."""
        optimizer = self.optimizer
        if optimizer.__dict__.get("found_inf"):
            return
        if (scale := optimizer.__dict__.get("grad_scale")) is not None:
            factor = scale.double().reciprocal().float()
            for _, gradient, _ in self._gradients():
                gradient.detach().mul_(factor)
        if function := optimizer._step_function:
            with torch.enable_grad():
                self.loss = self.closure() if self.closure else None
            with torch.no_grad():
                for parameter, gradient, group in self._gradients():
                    function(optimizer, parameter, gradient, group)
        else:
            closure = [self.closure] if self.closure else []
            self.loss = optimizer._inner.step(*closure, **self.arguments)

    def _gradients(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
        for group in self.optimizer.param_groups:
            yield from ((p, p.grad, group) for p in group["params"] if p.grad is not None)

    def start_combining(self) -> None:
        """Start `combine` in the background. The parameters must not change until it is called."""
        optimizer = self.optimizer
        if self._early or self._has_combined or not optimizer._may_start_early:
            return
        # Whatever is wrong now either is mended by the time of `combine`, or raises there.
        with suppress(TypeError, ValueError, RuntimeError):
            if (route := optimizer._route(optimizer._round)) and (
                buckets := self.buckets()
            ).tensors:
                self._early = EarlyExchange(buckets, route)

    def finish_combining(self) -> None:
        """Complete what `start_combining` began, if anything."""
        if early := self._early:
            self._early, self._has_combined = None, True
            if not early.finish(self.parameters()):
                self.optimizer._may_start_early = False
                warnings.warn(
                    "parameters were changed between the forward pass and step(), so they miss "
                    "this exchange; later exchanges wait for step()",
                    stacklevel=2,
                )

    def combine(self) -> None:
        """x <- W x, with this round's weights. It happens once in a step, and only if due."""
        self.finish_combining()
        if self.is_due and not self._has_combined:
            self._has_combined = True
            buckets = self.buckets()
            with _refusing(buckets):
                route = self.optimizer._route(self.optimizer._round)
            if route:
                exchange(buckets, route)


@contextmanager
def _refusing(buckets: Buckets) -> Iterator[None]:
    """If the block fails, the peers hear why in place of the buckets."""
    try:
        yield
    except Exception as error:
        for bucket in buckets:
            current().job.refuse(str(error), bucket.name)
        raise
