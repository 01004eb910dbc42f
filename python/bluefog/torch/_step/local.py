"""The part of `Step` that is local to one rank: parameters, algorithm state and the inner step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bluefog._gossip.gossip import Gossip
from bluefog._gossip.routing_options import CommunicationType
from bluefog.torch._step.inner import InnerOptimizer
from bluefog.torch._step.slopes import Slopes, adding_slopes
from bluefog.torch._tensors.private_api import version_of
from bluefog.torch._tensors.shards import shard_of


class LocalStep:
    def __init__(self, inner: InnerOptimizer, gossip: Gossip, period: int) -> None:
        self._inner, self._period = inner, period
        #: The `GossipOptimizer`.
        self.optimizer: Any = inner.wrapper
        #: The ranks. Its methods are the operations of `bf`, such as `allreduce`.
        self.group, self._gossip = gossip.group, gossip
        #: The passes of earlier steps since the last exchange.
        self.earlier_passes = 0
        #: The backward runs so far, where they are counted.
        self.backward_runs = 0
        #: Whether the last of them was inside `no_sync`, so that no hook has seen its gradients.
        self.ends_muted = False
        #: What `optimizer.step` was given, and what it will return.
        self.closure: Callable[[], Any] | None = None
        self.arguments: dict[str, Any] = {}
        self.loss: Any = None
        #: Whether the closure has run. Only its first call counts towards the passes, since LBFGS
        #: calls it more often on some ranks than on others.
        self.has_evaluated = False
        #: The rank and the parameter whose gradient has made the mean gradient not finite.
        self.spoilt_by: tuple[int, Tensor] | None = None
        #: The id and version of each gradient at the start of the inner step.
        self._stamps: list[tuple[int, int]] = []
        self._is_unscaled = self._had_grad = self._has_tracked = self._is_out_of_turn = False

    @property
    def passes(self) -> int:
        """The passes since the last exchange, this step's included."""
        return self.earlier_passes + max(self.backward_runs, 1)

    @property
    def is_due(self) -> bool:
        """Whether this step exchanges. Its closure can still make that true; see `evaluate`."""
        return self.passes >= self._period or self._is_out_of_turn

    @property
    def communicates(self) -> bool:
        """False under `CommunicationType.empty`, which the methods here heed by themselves."""
        return self._gossip.routing.options.communication_type is not CommunicationType.empty

    def trainable(self) -> list[Tensor]:
        """The parameters that are being trained, each once."""
        return self._inner.parameters.trainable()

    def parameters(self) -> list[Tensor]:
        """As `trainable`, but with one tensor for any that share memory, for changes in place."""
        distinct: dict[object, Tensor] = {}
        for p in self.trainable():
            distinct.setdefault((p.data_ptr() or id(p), p.device, p.nbytes), p)
        return list(distinct.values())

    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups, to read. Of a sharded model they have this rank's shards."""
        groups: list[dict[str, Any]] = self.optimizer.param_groups
        if not self._inner.parameters.has_shards:
            return groups
        return [group | {"params": list(map(shard_of, group["params"]))} for group in groups]

    def learning_rates(self) -> list[float]:
        """One for each of `parameters`. Where the inner optimizer has none, it is 1."""
        rates: dict[Tensor, float] = {}
        for group in self.param_groups():
            if group.get("lr") is not None:
                rates |= dict.fromkeys(group["params"], float(group["lr"]))
        return [rates.get(p, 1.0) for p in self.parameters()]

    def state(
        self,
        name: str,
        start: Callable[[Tensor], Tensor] = torch.zeros_like,
        precise: bool = True,
    ) -> list[Tensor]:
        """A tensor for each of `parameters`, which lasts and is part of `state_dict()`.

        Args:
            name: Tells an algorithm's lists apart.
            start: Makes the first value from the parameter.
            precise: Whether it has at least float32's precision, or else the parameter's dtype.
        """
        with torch.inference_mode(False):
            return self._gossip.kept.get(
                name, self.parameters(), lambda p: start(p.detach()).contiguous(), precise
            )

    def strides(self, name: str) -> list[Tensor]:
        """As `state`, for tensors that are proportional to the learning rate, such as a velocity.
        They start at zero, and are scaled down when the rate falls, unless it falls to 0. They are
        not scaled up, which would magnify rounding errors and old differences between ranks."""
        tensors = self.state(name)
        self._gossip.kept.follow_rates(name, self.parameters(), self.learning_rates())
        return tensors

    def has_state(self, name: str) -> bool:
        """Whether this `state` has been started for all of `parameters`."""
        return self._gossip.kept.covers(name, self.parameters())

    def forget(self, *names: str) -> None:
        """Drop the `state` of these names, so that its next use starts afresh."""
        for name in names:
            self._gossip.kept.forget(name)

    def begin(self, closure: Callable[[], Any] | None, arguments: dict[str, Any]) -> None:
        """Record the arguments of `optimizer.step`."""

        def evaluate() -> Any:
            assert closure
            loss, self.has_evaluated = closure(), True
            return loss

        self.closure, self.arguments = closure and evaluate, arguments
        self.has_evaluated = self._is_unscaled = False
        self._had_grad = torch.is_grad_enabled()

    def evaluate(self) -> None:
        """Run the closure now, if there is one. The inner step's first call then reuses that."""
        if not (closure := self.closure):
            return
        with torch.enable_grad():
            losses = [closure()]

        def reuse() -> Any:
            # Sharpness-aware minimization uses the gradients up before it calls the closure.
            if losses and self._stamps == self._gradient_stamps():
                return losses.pop()
            losses.clear()
            return closure()

        self.closure = reuse

    def _gradient_stamps(self) -> list[tuple[int, int]]:
        return [(id(gradient), version_of(gradient)) for _, gradient, _ in self._inner.gradients()]

    def unscale(self) -> bool:
        """Undo `GradScaler`'s factor on the gradients. False if it has found an overflow."""
        if self.optimizer.__dict__.get("found_inf"):
            return False
        scale = self.optimizer.__dict__.get("grad_scale")
        if scale is not None and not self._is_unscaled:
            self._is_unscaled, factor = True, scale.double().reciprocal().float()
            for _, gradient, _ in self._inner.gradients():
                gradient.mul_(factor.to(gradient.device))
        return True

    def adapt(self, slopes: Callable[[], Slopes] | None = None) -> None:
        """Take the inner optimizer's step, unless `GradScaler` has found an overflow.

        Args:
            slopes: Gives a contiguous tensor to add to each parameter's gradient, for this step
                only. It takes the place of drift correction.
        """
        inner = self._inner
        corrects = inner.drift is not None and self.communicates and not slopes
        if self.unscale():
            slopes = partial(self._correct_drift, has_gradients=True) if corrects else slopes
            closure = self.closure
            self._stamps = self._gradient_stamps() if closure else []
            added = adding_slopes(inner.plain, closure, slopes) if slopes else nullcontext(closure)
            with self._gain(corrects), added as closure:
                self.loss = inner.step(self.parameters, closure, self.arguments, self._had_grad)
            if inner.finite:
                inner.finite.run(self.spoilt_by)
        if corrects and not self._has_tracked:
            # The peers wait for this rank's tracker.
            self._correct_drift(has_gradients=False)

    def _gain(self, corrects: bool) -> AbstractContextManager[None]:
        drift = self._inner.drift
        return drift.gain.applied() if drift and corrects else nullcontext()

    def _correct_drift(self, has_gradients: bool) -> Slopes:
        """The terms to add to the gradients. Only a step's first call tracks and exchanges."""
        assert self._inner.drift
        is_first, self._has_tracked = not self._has_tracked, True
        share = (self.passes - self.earlier_passes) / self._period * (is_first and has_gradients)
        may_sum = bool(share) and self.closure is None
        trained = self._inner.parameters.trained()
        return self._inner.drift.slopes(trained, share, is_first and self.is_due, may_sum)
