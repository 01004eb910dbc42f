"""Takes a step while backward runs: each stage adapts, and starts its mix, once it has gradients.

Stages are sent in one order on all ranks, from the last to the first, so the ranks never wait for
one another in a circle. A stage with a parameter that gets no gradient waits for the end of
backward, and so do those before it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from bluefog._gossip.buckets import Bucket
from bluefog._gossip.exchanges import Call, Finish, Started
from bluefog._gossip.gossip import Gossip
from bluefog.torch._step import arrivals
from bluefog.torch._step.drift_stages import DriftStages
from bluefog.torch._step.inner import InnerOptimizer
from bluefog.torch._step.inner_state import is_from_torch
from bluefog.torch._step.slopes import adding_slopes
from bluefog.torch._tensors.adapter import TORCH, has_process_group
from bluefog.torch._tensors.private_api import has_foreign_step, has_step_hooks, not_compiled

#: NCCL needs the same order of calls on all ranks. So on a GPU a stage steps when backward has gone
#: through this many further ones, and not as soon as its peers' trackers have come.
_LAG = 2
#: So many stages are left when backward ends, if the peers keep pace.
_TAIL = 2


def can_step_in_backward(inner: InnerOptimizer, gossip: Gossip) -> bool:
    """Ranks that are set up alike get the same answer."""
    routing, plain = gossip.routing, inner.plain
    return not (
        isinstance(plain, LBFGS)
        or not is_from_torch(plain)
        or has_foreign_step(plain)
        # DDP and FSDP write the gradients again at the end of backward.
        or has_process_group()
        or routing.counts_per_edge
        or (inner.drift and routing.is_hierarchical)
        or not gossip.stages(inner.parameters.in_order_of_models)
    )


@contextmanager
def _holding_only(optimizer: Optimizer, chosen: list[list[Tensor]]) -> Iterator[None]:
    """`chosen` has a list for each group."""
    groups = optimizer.param_groups
    held = [group["params"] for group in groups]
    try:
        for group, parameters in zip(groups, chosen, strict=True):
            group["params"] = parameters
        yield
    finally:
        for group, parameters in zip(groups, held, strict=True):
            group["params"] = parameters


class StepInBackward:
    """One step. It has the arithmetic of `Step.adapt` and then `Step.combine`."""

    def __init__(self, inner: InnerOptimizer, gossip: Gossip) -> None:
        # Falling back to the two calls would not do, since a peer may have no such hook.
        if has_step_hooks(inner.plain):
            raise ValueError(
                "under overlap=True, backward_and_step would run the optimizer's step hooks for "
                "each stage; remove them, or call loss.backward() and step() on all ranks"
            )
        self._inner, self._gossip = inner, gossip
        self._stages = stages = gossip.stages(inner.parameters.in_order_of_models)
        self._stage_of = {id(p): at for at, it in enumerate(stages) for p in it.buckets.tensors}
        #: For each stage and group, the inner optimizer's parameters.
        self._held: list[list[list[Tensor]]] = [
            [[] for _ in inner.plain.param_groups] for _ in stages
        ]
        #: Its excluded parameters are not mixed, and step with the first stage.
        for index, group in enumerate(inner.plain.param_groups):
            for p in group["params"]:
                self._held[self._stage_of.get(id(p), 0)][index].append(p)
        self._awaited = [set(map(id, stage.buckets.tensors)) for stage in stages]
        #: The stages from these on have been sent, and have stepped in the order of backward.
        self._sent = self._stepped = len(stages)
        self._is_on_gpu = any(bucket.view.device for stage in stages for bucket in stage.buckets)
        self._drift: DriftStages | None = None
        self._mixes: list[tuple[Bucket, Finish]] = []
        #: The calls that this rank still owes its peers.
        self._owed = {bucket.name for stage in stages for bucket in stage.buckets}

    def run(self, loss: Tensor) -> None:
        gossip, drift = self._gossip, self._inner.drift
        parts = [stage.buckets.tensors for stage in self._stages]
        if plan := drift and drift.plan(self._inner.parameters.trained(), parts):
            self._owed.update(plan.calls)
        with gossip.routing.rejecting(self._owed):
            self._start_mix = gossip.prepare_stage_mix()
            if drift:
                # If it cannot find the trackers' edges, all calls must be rejected together.
                gossip.routing.carrier(gossip.round)
        with ExitStack() as stack:
            stack.callback(arrivals.expect, self._mixes)
            stack.callback(self._leave_the_rest)
            if drift and plan:
                self._drift = stack.enter_context(drift.in_stages(plan, self._start_call))
            self._run_backward(loss)
            complete = self._sent
            while self._sent:
                self._send_next()
            # A peer that is behind is still in backward, and needs these mixes first.
            while self._stepped > complete + _TAIL:
                self._step_next()
            if self._drift:
                self._drift.agree_on_usage()
            # The next forward pass needs them in this order.
            for stage in range(self._stepped):
                self._step(stage)

    def _run_backward(self, loss: Tensor) -> None:
        with ExitStack() as stack:
            for stage in self._stages:
                for p in stage.buckets.tensors:
                    if p.requires_grad:
                        hook = p.register_post_accumulate_grad_hook(self._on_gradient)
                        stack.callback(hook.remove)
            # On a thread of torch's own, a hook that waits would not see Ctrl-C.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()

    @not_compiled
    def _on_gradient(self, parameter: Tensor) -> None:
        if (stage := self._stage_of[id(parameter)]) >= self._sent:
            raise RuntimeError(
                f"backward has reached {self._inner.parameters.name_of(parameter)} again after its "
                "step had begun, as under checkpoint(use_reentrant=True) with shared weights; pass "
                "use_reentrant=False, or call loss.backward() and step()"
            )
        if parameter.grad is not None:
            self._awaited[stage].discard(id(parameter))
        # The first stage waits for the end, where the excluded parameters have their gradients too.
        while self._sent > 1 and not self._awaited[self._sent - 1]:
            self._send_next()
            if self._is_on_gpu and self._stepped - self._sent > (_LAG if self._drift else 0):
                self._step_next()
        while not self._is_on_gpu and self._stepped > self._sent and self._has_come():
            self._step_next()

    def _has_come(self) -> bool:
        return not self._drift or self._drift.has_come(self._stepped - 1)

    def _step_next(self) -> None:
        self._stepped -= 1
        self._step(self._stepped)

    def _send_next(self) -> None:
        self._sent -= 1
        if self._drift:
            self._drift.send(self._sent)

    def _start_call(self, call: Call) -> Started:
        *_, name = call
        self._owed -= {name}
        return self._gossip.exchanges.start_call(call)

    def _step(self, index: int) -> None:
        inner, stage = self._inner, self._stages[index]
        slopes = self._drift and partial(self._drift.slopes, index)
        added = adding_slopes(inner.plain, None, slopes) if slopes else nullcontext()
        with added, _holding_only(inner.plain, self._held[index]):
            inner.step(parameters=list, closure=None, arguments={}, with_grad=False)
        # A fused optimizer does not, and backward would then not notice a later use of the values.
        TORCH.mark_changed(stage.buckets.tensors)
        if inner.finite:
            inner.finite.run_on(stage.buckets)
        self._owed.difference_update(bucket.name for bucket in stage.buckets)
        self._mixes += self._start_mix(stage)

    def _leave_the_rest(self) -> None:
        """After an error the peers do without this rank, and its next step matches theirs."""
        for name in self._owed:
            self._gossip.group.job.skip(name)
