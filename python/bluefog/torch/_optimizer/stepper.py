"""Runs an algorithm's steps for one optimizer, and holds all that lasts from step to step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bluefog import _turns
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.membership import MembershipCheck
from bluefog._gossip.models import broadcast_parameters
from bluefog._gossip.needs import Drift
from bluefog._gossip.routing import Routing
from bluefog._gossip.shards import has_machines_of_several
from bluefog._group import Group
from bluefog.torch._optimizer.choices import Choices, taken
from bluefog.torch._optimizer.thaws import Thaws
from bluefog.torch._step import arrivals
from bluefog.torch._step.drift import DriftCorrection
from bluefog.torch._step.finite import FiniteCheck
from bluefog.torch._step.hooks import Hooks, silenced
from bluefog.torch._step.in_backward import StepInBackward, can_step_in_backward
from bluefog.torch._step.inner import InnerOptimizer
from bluefog.torch._step.inner_state import InnerState, is_from_torch
from bluefog.torch._step.overlap import OverlappedMix
from bluefog.torch._step.step import Step
from bluefog.torch._tensors.adapter import TORCH
from bluefog.torch.algorithms import Change

#: The name of the collectives in which the ranks build an optimizer.
SETUP = "GossipOptimizer"


class Stepper:
    """The constructor only checks the arguments, locally. `start` then involves the other ranks."""

    def __init__(
        self, group: Group, name: str, inner: InnerOptimizer, routing: Routing, choices: Choices
    ) -> None:
        self.group, self.inner, self.choices = group, inner, choices
        self.algorithm, parameters = choices.algorithm, inner.parameters
        self._facts = choices.check(routing, parameters.candidates()) if choices.is_checked else []
        compression = choices.compression
        self._new_combiner = (
            compression.combiner(routing.topology()) if compression else OverlappedMix
        )
        cast = self._new_combiner().cast
        self.gossip = Gossip(
            group, parameters.trainable, name=name, adapter=TORCH, routing=routing, cast=cast
        )
        self.hooks = Hooks(group, self, parameters.models)
        #: If the ranks must stay identical: the parameters that have been made equal on all.
        self._alike: set[Tensor] | None = None
        #: Whether the program is inside `no_sync`.
        self.is_muted = False
        #: Set for a `step` that is to run backward from it.
        self.loss: Tensor | None = None
        self._reset()
        self.algorithm.check(self.current)

    def start(self) -> None:
        """Collective, unless the choices are unchecked."""
        inner, algorithm, choices = self.inner, self.algorithm, self.choices
        if self._facts:
            self.group.agree(SETUP, self._facts, SETUP)
            self.gossip.free_unused_windows()
            self._choose_default_topology()
        if not (is_from_torch(inner.plain) or algorithm.keeps_replicas):
            inner.state = InnerState(self.gossip, inner.plain, mixes_all=choices.is_checked)
        if algorithm.drift is Drift.IMPOSSIBLE:
            inner.unmixed_by = type(algorithm).__name__
        if choices.broadcast:
            self._broadcast()
        taken[algorithm], inner.drift = True, self._new_drift()
        # A robust algorithm goes on beside a rank whose values are bad.
        if not algorithm.attackers:
            may_be_late = not (self.group.survives or algorithm.keeps_replicas)
            inner.finite = FiniteCheck(inner.parameters, self.gossip, may_be_late)
        self.attach_hooks()
        algorithm.begin(self.current)

    def _choose_default_topology(self) -> None:
        """GPUs of one host have a fast link to one another, and share a slow one to the rest."""
        if has_machines_of_several(self.group) or self.group.may_grow:
            is_wanted = self.choices.suits_hierarchy() and self._is_on_gpu()
            if all(self.group.allgather_object(is_wanted, SETUP)):
                self.gossip.routing.prefer_machines()

    def _is_on_gpu(self) -> bool:
        parameters = self.inner.parameters.candidates()
        return any(TORCH.is_on_gpu(it) for it in parameters if not (is_lazy(it) or it.is_meta))

    def _broadcast(self) -> None:
        """Give all ranks the model of the lowest one that takes part."""
        parameters, state = self.inner.parameters, self.inner.state
        tensors = parameters.shared()
        columns = state.columns(tensors).values() if state else ()
        tensors += [entry for column in columns for entry in column.values()]
        broadcast_parameters(self.group, tensors, self.group.lowest_rank(SETUP))
        self._note_alike()

    def _note_alike(self) -> None:
        if self.choices.broadcast and self.algorithm.keeps_replicas:
            self._alike = {p for p in self.inner.parameters.candidates() if not is_lazy(p)}

    def _new_drift(self) -> DriftCorrection | None:
        is_needed = self.choices.corrects_drift and (self.group.size > 1 or self.group.may_grow)
        has_gain = self.algorithm.drift is Drift.ALWAYS
        return DriftCorrection(self.gossip, self.inner.plain, has_gain) if is_needed else None

    def _new_step(self) -> Step:
        return Step(self.inner, self.gossip, self.choices.period, self.combiner)

    def _reset(self) -> None:
        self.combiner = self._new_combiner()
        self.combiner.gossip = self.gossip
        self._thaws = Thaws(self.inner.parameters, self.gossip.routing)
        #: The step under way.
        self.current = self._new_step()
        #: Runs once, at the start of the next `step`.
        self.before_next_step: Callable[[], None] | None = None

    def rewind(self, change: Change) -> None:
        """Drop the step under way, and go to the start of the schedule. All ranks do this."""
        # If the last mix has failed, the cause has come to light in some other way by now.
        with suppress(RuntimeError, TimeoutError, ValueError):
            arrivals.settle(self.inner.parameters.candidates)
        self.gossip.rewind()
        self._reset()
        if self.inner.state:
            self.inner.state.forget_agreement()
        if change in (Change.MEMBERS, Change.MEAN):
            self.gossip.membership = MembershipCheck()
        self.algorithm.on_change(self.current, change)

    def go_on_from_mean(self) -> None:
        """As `rewind`, but keeping the place in the schedule; see `Change.MEAN`."""
        step, round = self.current, self.gossip.round
        self.rewind(Change.MEAN)
        self._note_alike()
        self.gossip.round, self.current.earlier_passes = round, step.earlier_passes
        self.current.backward_runs = step.backward_runs

    def restart(self) -> None:
        """Rewind after an abort, and drop the drift corrections, which may be half updated."""
        self.rewind(Change.EXCHANGES)
        self.gossip.membership, self.inner.drift = MembershipCheck(), self._new_drift()

    def attach_hooks(self) -> None:
        parameters = self.inner.parameters
        heard = parameters.candidates() if self.choices.counts_backward else []
        backward = [p for p in heard if p.is_floating_point() or p.is_complex()]
        # torch would run a GPU's backward pass on a thread of its own. The program's thread, which
        # alone handles signals, would then not see Ctrl-C while a hook waits for the peers.
        if self.algorithm.overrides("after_backward") and self._is_on_gpu():
            torch.autograd.set_multithreading_enabled(False)
        self.hooks.attach(parameters.own(), self.algorithm.overrides("before_forward"), backward)

    def step(self, closure: Callable[[], Any] | None, arguments: dict[str, Any]) -> Any:
        """The whole of `optimizer.step()`."""
        self.group.check_open()
        _turns.begin_step()
        unused = arrivals.settle(self.inner.parameters.candidates)
        if self.group.survives:
            self.group.check_may_step(self.gossip.name)
        if action := self.before_next_step:
            self.before_next_step = None
            action()
        step, drift = self.current, self.inner.drift
        step.begin(closure, arguments)
        try:
            with silenced(), torch.no_grad(), self.following(), self.combiner.around_step(step):
                self.attach_hooks()
                with nullcontext() if closure else self.inner.parameters.unchanging():
                    if self.loss is None:
                        self.algorithm.step(step)
                    else:
                        self._step_in_backward(step, self.loss)
                    self._check_parameters(step)
        except BaseException:
            # A step that fails before its exchange can be taken again; the peers still wait for it.
            if step.has_combined or step.has_sent:
                self.gossip.membership.asks_restart = True
                self._end(step)
            raise
        failure = drift and drift.failure
        self._end(step)
        if self.group.survives:
            self.group.job.count_step()
            self.group.update_view()
        self.gossip.raise_failure()
        if failure:
            raise failure
        arrivals.warn_of_gradients(() if closure else unused)
        return step.loss

    def can_step_in_backward(self, loss: Tensor) -> bool:
        """If not, backward runs before the step. A bad loss raises there, and uses up no step."""
        is_plain = self.choices.period == 1 and self.current.communicates and not self.is_muted
        return (
            is_plain
            and loss.requires_grad
            and loss.numel() == 1
            and self.algorithm.steps_in_stages()
            and can_step_in_backward(self.inner, self.gossip)
        )

    def _step_in_backward(self, step: Step, loss: Tensor) -> None:
        staged = StepInBackward(self.inner, self.gossip)
        # From here on the round is used up, even if it fails.
        step.has_combined = True
        staged.run(loss)

    def _check_parameters(self, step: Step) -> None:
        """Handle parameters that were added, frozen or unfrozen since the optimizer was made."""
        if not step.is_due:
            return
        if self.choices.is_checked and self.algorithm.uses_topology:
            self._thaws.check(step)
        if self._alike is not None and step.communicates:
            # Lazy and added parameters were not there to be broadcast, and nothing else mixes them.
            if new := [p for p in step.trainable() if p not in self._alike]:
                step.average("new", new)
            self._alike.update(new)

    def _end(self, step: Step) -> None:
        self.gossip.round += step.is_due
        self.current = self._new_step()
        self.current.earlier_passes = 0 if step.is_due else step.passes
        if self.inner.drift:
            self.inner.drift.failure = None

    def following(self) -> AbstractContextManager[None]:
        """In the block, the inner optimizer's copies of the parameters change with them."""
        state = self.inner.state
        return state.following(self.current.parameters) if state else nullcontext()

    def synchronize(self) -> None:
        arrivals.settle(self.inner.parameters.candidates)
        with torch.no_grad(), self.following():
            self.current.finish_combining()
        self.gossip.raise_failure(wait=True)

    def state_dict(self) -> dict[str, Any]:
        gossip, parameters = self.gossip, self.inner.parameters.everything()
        state: dict[str, Any] = {"round": gossip.round, "passes": self.current.earlier_passes}
        state |= self.algorithm.state_dict()
        if gossip.kept:
            state["kept"] = {"method": self.choices.method, **gossip.state_dict(parameters)}
        if self.inner.drift:
            state["drift"] = self.inner.drift.state_dict(parameters)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters, kept = self.inner.parameters.everything(), state.get("kept")
        if (drift := self._new_drift()) and "drift" in state:
            drift.load_state_dict(state["drift"], parameters)
        is_ours = kept and kept["method"] == self.choices.method
        self.gossip.load_state_dict(kept if is_ours else None, parameters)
        self.inner.drift = drift
        self.combiner.note_load()
        self.gossip.round, self.current.earlier_passes = state["round"], state["passes"]
        self.algorithm.load_state_dict(state)

    # The rest is what `Hooks` calls. The algorithm hears only of passes that lead to an exchange.

    def _leads_to_exchange(self) -> bool:
        step = self.current
        if self.is_muted:
            return False
        if step.has_evaluated:
            return step.is_due
        return step.earlier_passes + step.backward_runs + 1 >= self.choices.period

    def before_forward(self) -> None:
        if self._leads_to_exchange():
            self.algorithm.before_forward(self.current)

    def after_gradient(self, parameter: Tensor) -> None:
        if self._leads_to_exchange() and self.current.communicates:
            self.algorithm.after_gradient(self.current, parameter)

    def after_backward(self) -> None:
        step, is_due = self.current, self._leads_to_exchange()
        step.backward_runs += not (step.has_evaluated or self.is_muted)
        step.ends_muted = self.is_muted
        if is_due and step.communicates:
            self.algorithm.after_backward(step)
