"""One exchange of drift correction, in stages that start while backward runs."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from bluefog._gossip.drift import BOOST, RATE, Blocks, Coder, ShardCoder, spread_idle
from bluefog._gossip.exchanges import Call, Started
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.tracker_swap import TrackerSwap
from bluefog.errors import MismatchError
from bluefog.torch._step.slab import FusedCoder, Slab
from bluefog.torch._step.slopes import Slopes, Sums
from bluefog.torch._step.usage import Usage


class _Sent(NamedTuple):
    slab: Slab
    blocks: Blocks
    coder: Coder
    inbox: list[Any]
    started: Started


class Plan:
    """The slabs of each stage, and the names of all calls."""

    def __init__(self, name: str, slabs: Sequence[Slab], stages: list[list[int]]) -> None:
        """`stages` has the ids of their parameters."""
        self.stages, self.note, self.idle = stages, name, f"{name}.idle"
        parts = ([slab.part(ids) for slab in slabs] for ids in map(set, stages))
        self.slabs = [
            {f"{name}{stage}.{index}": part for index, part in enumerate(held) if part}
            for stage, held in enumerate(parts)
        ]
        self.calls = [self.note, self.idle, *chain(*self.slabs)]
        self.is_on_host = all(slab.is_on_host for slab in slabs)


class DriftStages:
    """`send` each stage once it has its gradients, and later ask for its `slopes`.

    Args:
        extra: See `DriftExchange.run`.
        start: Starts a call in the background.
    """

    def __init__(
        self,
        gossip: Gossip,
        swap: TrackerSwap,
        usage: Usage,
        plan: Plan,
        extra: Any,
        start: Callable[[Call], Started],
    ) -> None:
        self._gossip, self._swap, self._usage, self._plan = gossip, swap, usage, plan
        self._start = start
        self._note = swap.note(plan.note, extra)
        self._unread: Started | None = start(self._note.call)
        self._sent: dict[int, list[_Sent]] = {}
        self._resets = False
        self._unused: list[Tensor] = []
        #: The `extra` of each peer that was there.
        self.extras: list[Any] = []

    def send(self, stage: int) -> None:
        self._sent[stage], job = [], self._gossip.group.job
        for name, slab in self._plan.slabs[stage].items():
            blocks = slab.blocks(job)
            coder: Coder
            if self._plan.is_on_host:
                coder = FusedCoder(
                    slab, blocks.change, job, rate=RATE, boost=BOOST, adds_gradients=True
                )
            else:
                slab.track(RATE)
                coder = ShardCoder(self._gossip, blocks, self._swap.carrier)
            call, inbox = self._swap.message(name, coder.message)
            self._sent[stage].append(_Sent(slab, blocks, coder, inbox, self._start(call)))

    def has_come(self, stage: int) -> bool:
        """Whether `slopes` would not wait."""
        return all(it.started.has_ended() for it in self._sent[stage])

    def agree_on_usage(self) -> None:
        """Call this after the last `send`. Until then, only stages with all gradients can step."""
        self._usage.note_gradients()
        call, inbox = self._swap.message(self._plan.idle, self._usage.idle.copy())
        self._start(call).finish()
        self._read_note()
        spread_idle(self._usage.idle, inbox)
        self._unused = self._usage.unused()

    def _read_note(self) -> None:
        if self._unread:
            try:
                self._unread.finish()
            except MismatchError as error:
                raise MismatchError(
                    f"{error}; do all ranks call backward_and_step? If only some have a process "
                    "group or a replaced step, call loss.backward() and step() instead"
                ) from None
            self._unread = None
            self.extras = [body for body, _ in self._swap.terms(self._swap.read(self._note))]
            self._resets = self._swap.follow_epochs()

    def slopes(self, stage: int) -> Slopes:
        self._read_note()
        slopes = Sums() if self._plan.is_on_host else Slopes()
        for slab, blocks, coder, inbox, started in self._sent.pop(stage):
            started.finish()
            coder.hear(self._swap.terms(inbox))
            coder.add_change(self._resets)
            slopes.update(
                coder.parts() if isinstance(coder, FusedCoder) else slab.slopes(blocks, BOOST)
            )
        for p in self._unused:
            slopes.pop(p, None)
        return slopes
