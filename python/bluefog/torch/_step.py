"""What an algorithm can do in one step of `GossipOptimizer`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bluefog._refusal import refuse
from bluefog._session import current
from bluefog.torch._buckets import Buckets
from bluefog.torch._routing import CommunicationType

if TYPE_CHECKING:
    from bluefog.torch._optimizer import GossipOptimizer


class Step:
    """One step, from the end of the last `optimizer.step()` to the end of the next."""

    def __init__(self, optimizer: GossipOptimizer) -> None:
        self.optimizer = optimizer
        #: The backward runs so far, where they are counted.
        self.backward_runs = 0
        #: What `optimizer.step` was given, and what it will return.
        self.closure: Callable[[], Any] | None = None
        self.arguments: dict[str, Any] = {}
        self.loss: Any = None
        #: Whether the closure has run. Only its first call counts towards the passes, since LBFGS
        #: calls it more often on some ranks than on others.
        self.has_evaluated = False
        #: Whether this step's exchange has been made, or has failed.
        self.has_combined = False

    @property
    def passes(self) -> int:
        """The passes since the last exchange, this step's included."""
        return self.optimizer._passes + max(self.backward_runs, 1)

    @property
    def is_due(self) -> bool:
        """Whether this step exchanges. Its closure can still make that true; see `evaluate`."""
        return self.passes >= self.optimizer._period

    @property
    def communicates(self) -> bool:
        """False under `CommunicationType.empty`, which `combine` heeds by itself."""
        return self.optimizer.communication_type is not CommunicationType.empty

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

    def begin(self, closure: Callable[[], Any] | None, arguments: dict[str, Any]) -> None:
        """Take what `optimizer.step` was given."""

        def evaluate() -> Any:
            assert closure
            loss, self.has_evaluated = closure(), True
            return loss

        self.closure, self.arguments = closure and evaluate, arguments
        self.has_evaluated = False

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
            with torch.no_grad():
                for _, gradient, _ in self._gradients():
                    gradient.mul_(factor.to(gradient.device))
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
        """Start `combine` in the background, if this loop has shown that to be safe."""
        optimizer, overlap = self.optimizer, self.optimizer._overlap
        if overlap.is_noted or self.has_combined:
            return
        parameters = self.parameters()
        # A frozen module's forward pass serves another optimizer, or its gradients are leftovers.
        if not parameters or not all(parameter.requires_grad for parameter in parameters):
            return
        if overlap.note(parameters, optimizer._edges(optimizer._round)):
            # Whatever is wrong now either is mended by the time of `combine`, or raises there.
            with suppress(TypeError, ValueError, RuntimeError):
                if route := optimizer._route(optimizer._round):
                    overlap.start(self.buckets(), route)

    def finish_combining(self) -> None:
        """Combine now, if `start_combining` has been asked to."""
        if self.optimizer._overlap.is_noted:
            self.combine()

    def combine(self) -> None:
        """x <- W x, with this round's weights. It happens once in a step, and only if due."""
        if self.has_combined or not self.is_due:
            return
        self.has_combined, optimizer = True, self.optimizer
        buckets = self.buckets()
        if optimizer._overlap.finish(buckets.tensors, optimizer._edges(optimizer._round)):
            return
        try:
            route = optimizer._route(optimizer._round)
        except Exception as error:
            is_gossip = optimizer.communication_type is CommunicationType.neighbor_allreduce
            sides = {"src_weights": optimizer.src_weights, "dst_weights": optimizer.dst_weights}
            for bucket in buckets:
                refuse(current(), error, {"name": bucket.name, **(sides if is_gossip else {})})
            raise
        if route:
            optimizer._exchanges.run(buckets, route)
