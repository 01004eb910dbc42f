"""`steps`, the loop of a job whose ranks come and go.

Ranks arrive and leave in a *transition*, which all members make before the same step. They take
the mean of their models, so that a rank can go without its part being lost, and a copy of any
member changes nothing. A rank that dies needs no transition, but to share out its samples.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, SupportsIndex

from torch.optim import Optimizer

from bluefog._arguments import as_count
from bluefog._caller import warn
from bluefog._default_group import default_group
from bluefog._group import Group
from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._elastic import notice
from bluefog.torch._elastic.sampler import Report
from bluefog.torch._elastic.saving import Saving
from bluefog.torch._elastic.state import LoopState
from bluefog.torch._step.parameter_set import Models


def steps(
    total: SupportsIndex,
    model: Models,
    optimizer: Optimizer | Iterable[Optimizer] | None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    every: SupportsIndex | None = None,
    **state: Any,
) -> Iterator[int]:
    """Count the steps of training up to `total`, while ranks come and go. All ranks run the loop.

    A newcomer gets all the state below from a member, and starts at the job's step. A rank that
    gets SIGTERM leaves at the end of a step, by `SystemExit(143)`. If too few would remain, all
    save the checkpoint and exit so. After the last step every rank holds the mean of the models;
    after a `break` each keeps its own.

    Args:
        total: The number of steps, including those that a checkpoint has behind it.
        model: A module, or a list of them.
        optimizer: Every optimizer that steps in the loop: one, a list of them, or None.
        checkpoint: A folder that all ranks share. The loop resumes from it, and saves to it when
            it ends or is stopped. `load_checkpoint` opens it too.
        every: Also save after every so many steps.
        **state: Other objects with `state_dict` and `load_state_dict`, such as a scheduler, a
            `GradScaler` or an `ElasticSampler`.

    Raises:
        MismatchError: If the ranks' models or settings differ. A newcomer raises it alone.
        PeerLostError: If the job has too few ranks left.
    """
    group, total = default_group(), as_count("total", total, 0, 2**62)
    if every is not None and checkpoint is None:
        raise ValueError("every says how often to save, so it needs checkpoint=folder")
    interval = None if every is None else as_count("every", every)
    held = LoopState(group, model, optimizer, state)
    if held.share and group.survives and not group.members:
        raise ValueError(
            "a simulation cannot share out a dead rank's samples; with deaths, give each rank "
            "its own data, in place of an ElasticSampler"
        )
    saving = None if checkpoint is None else Saving(group, checkpoint, held, total)
    return _Loop(group, total, held, saving, interval).run()


class _Note(NamedTuple):
    """What a member brings to a transition."""

    leaves: bool
    samples: Report | None


class _Loop:
    def __init__(
        self, group: Group, total: int, state: LoopState, saving: Saving | None, every: int | None
    ) -> None:
        self._group, self._total, self._state = group, total, state
        self._saving, self._every, self._share = saving, every, state.share
        #: The members' reports on their samples, as of the last meeting.
        self._reports: dict[int, Any] = {}

    def run(self) -> Iterator[int]:
        group, saving = self._group, self._saving
        group.loop_cleanup.close()
        with ExitStack() as cleanup:
            group.loop_cleanup, phase = cleanup, group.phases
            group.phases += 1
            self._set_up(cleanup, phase)
            if (first := self._enter(phase) if group.is_newcomer() else self._begin(phase)) is None:
                return
            if group.survives or saving:
                cleanup.enter_context(notice.listening(self._ask_to_leave))
            for step in range(first, self._total):
                while self._must_meet(phase, step):
                    with group.timeline_context("steps", "TRANSITION"):
                        self._make_transition(step)
                yield step
                if group.loop_cleanup is not cleanup:
                    raise RuntimeError("a loop of bf.steps cannot run inside another")
                if self._share:
                    self._share.end_step()
                self._save_if_due(step + 1)
            group.meet(None)
            self._state.average()
            self._state.go_on_from_mean()
            if saving:
                saving.finish(max(first, self._total))

    def _set_up(self, cleanup: ExitStack, phase: int) -> None:
        group = self._group
        if any(getattr(it.algorithm, "max_wait", None) for it in self._state.steppers):
            raise ValueError(
                "in bf.steps all ranks take the same steps, so max_wait cannot help; leave it out, "
                "or end a loop of your own by the clock"
            )
        group.loop_optimizers = {stepper.gossip.name for stepper in self._state.steppers}
        cleanup.callback(setattr, group, "loop_optimizers", None)
        if self._share:
            cleanup.callback(setattr, self._share, "is_in_loop", False)
        if group.members:
            cleanup.callback(group.members.end_phase, phase)

    def _facts_of_loop(self) -> list[str]:
        return [
            f"the loop has {self._total} steps",
            self._saving.fact() if self._saving else "there is no checkpoint's folder",
            f"every is {self._every}",
        ]

    def _facts(self) -> list[str]:
        return [*self._facts_of_loop(), *self._state.training().forms(), *self._state.settings()]

    def _begin(self, phase: int) -> int:
        """For a member. Returns the first step."""
        group, share = self._group, self._share
        first = self._saving.resume() if self._saving else 0
        group.agree("bf.steps", self._facts_of_loop())
        facts = self._facts()
        for peers, _ in self._state.by_peers():
            peers.agree("bf.steps", facts)
        self._reports = group.gather_by_rank(share and share.report(group))
        self._share_samples(list(self._reports))
        group.brief(phase, facts)
        return first

    def _enter(self, phase: int) -> int | None:
        """For a newcomer. Returns the first step, or None if the job has left this loop."""
        facts = self._facts()
        if (first := self._group.enter(phase, facts, self._state.refuse_untrained)) is None:
            self._state.skip()
            warn(
                "this newcomer skips a loop that the job has finished, so its model is untrained "
                "until the next; guard what saves it meanwhile with `not bf.is_newcomer()`"
            )
        else:
            self._regroup(is_newcomer=True)
            self._group.brief(phase, facts)
        return first

    def _save_if_due(self, step: int) -> None:
        is_last = step == self._total
        if not self._saving or not (is_last or (self._every and step % self._every == 0)):
            return
        try:
            self._saving.save(step)
        except CheckpointError as error:
            # The first save shows a folder that will never work. Later, ending would lose more.
            if is_last or step == self._every:
                raise
            warn(f"step {step} is not saved, and the loop goes on: {error}")

    def _ask_to_leave(self) -> None:
        if members := self._group.members:
            members.request_transition(wants_to_leave=True)
        else:
            self._group.job.ask_to_stop()

    def _must_meet(self, phase: int, step: int) -> bool:
        group, share = self._group, self._share
        group.update_view()
        if notice.has_come:
            self._ask_to_leave()
        elif share and group.members and not set(group.view.lost).isdisjoint(share.plan.ranks):
            group.members.request_transition(wants_to_leave=False)
        return group.job.reach(phase, step, share.progress if share else 0)

    def _make_transition(self, step: int) -> None:
        group, members, share = self._group, self._group.members, self._share
        leaves = notice.has_come or not members
        notes = group.meet(_Note(leaves, share.report(group) if share else None))
        self._reports = {rank: note.samples for rank, note in notes.items()}
        stayers = sum(not note.leaves for note in notes.values())
        # Newcomers may yet keep the job going, but they may also fail.
        if self._saving and stayers < min(members.min_ranks if members else 1, len(notes)):
            self._saving.save(step)
        if stayers:
            self._state.average()
        if not members:
            # Peers may still need this rank's last message.
            group.job.leave()
        if not (members and members.complete_transition(leaves)):
            raise SystemExit(notice.STATUS)
        self._regroup(is_newcomer=False)

    def _regroup(self, is_newcomer: bool) -> None:
        """The end of a transition, in which the newcomers take part too."""
        group, state = self._group, self._state

        def unpack(data: bytes) -> None:
            self._reports = state.unpack(data)

        ranks = group.hand_over(lambda: state.pack(self._reports), unpack if is_newcomer else None)
        if arrivals := [rank for rank in ranks if rank not in self._reports]:
            group.reopen_windows(arrivals)
        state.go_on_from_mean()
        self._share_samples(ranks)

    def _share_samples(self, ranks: list[int]) -> None:
        if self._share:
            self._share.replan(self._reports, ranks, self._group.rank)
            self._share.is_in_loop = True
