"""One exchange of drift correction, in stages that start while backward runs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from bluefog._gossip.drift import BOOST, RATE, Blocks, Coder, ShardCoder, spread_idle
from bluefog._gossip.exchanges import Call, Started
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.tracker_swap import TrackerSwap
from bluefog.torch._step.slab import FusedCoder, Slab
from bluefog.torch._step.slopes import Slopes, Sums
from bluefog.torch._step.usage import Usage


class _Sent(NamedTuple):
    slab: Slab
    blocks: Blocks
    coder: Coder
    inbox: list[Any]
    started: Started


def call_names(prefix: str, slabs: Sequence[Sequence[Slab]]) -> Iterator[str]:
    """Those of all calls of `DriftStages`."""
    messages = (f"{prefix}{i}.{j}" for i, held in enumerate(slabs) for j in range(len(held)))
    return chain([prefix, f"{prefix}.idle"], messages)


class DriftStages:
    """`send` each stage once it has its gradients, and later ask for its `slopes`.

    Args:
        prefix: Of the calls' names.
        slabs: Those of each stage.
        extra: See `DriftExchange.run`.
        start: Starts a call in the background.
    """

    def __init__(
        self,
        gossip: Gossip,
        swap: TrackerSwap,
        usage: Usage,
        prefix: str,
        slabs: Sequence[Sequence[Slab]],
        extra: Any,
        start: Callable[[Call], Started],
    ) -> None:
        self._gossip, self._swap, self._usage, self._prefix = gossip, swap, usage, prefix
        self._slabs, self._start = slabs, start
        self._is_fused = all(slab.is_on_host for slab in chain(*slabs))
        self._note = swap.note(prefix, extra)
        self._unread: Started | None = start(self._note.call)
        self._sent: dict[int, list[_Sent]] = {}
        self._resets = False
        self._unused: list[Tensor] = []
        #: The `extra` of each peer that was there.
        self.extras: list[Any] = []

    def send(self, stage: int) -> None:
        self._sent[stage], job = [], self._gossip.group.job
        for index, slab in enumerate(self._slabs[stage]):
            blocks = slab.blocks(job)
            coder: Coder
            if self._is_fused:
                coder = FusedCoder(
                    slab, blocks.change, job, rate=RATE, boost=BOOST, adds_gradients=True
                )
            else:
                slab.track(RATE)
                coder = ShardCoder(self._gossip, blocks, self._swap.carrier)
            call, inbox = self._swap.message(f"{self._prefix}{stage}.{index}", coder.message)
            self._sent[stage].append(_Sent(slab, blocks, coder, inbox, self._start(call)))

    def has_come(self, stage: int) -> bool:
        """Whether `slopes` would not wait."""
        return all(it.started.has_ended() for it in self._sent[stage])

    def agree_on_usage(self) -> None:
        """Call this after the last `send`. Until then, only stages with all gradients can step."""
        self._usage.note_gradients()
        call, inbox = self._swap.message(f"{self._prefix}.idle", self._usage.idle.copy())
        self._start(call).finish()
        self._read_note()
        spread_idle(self._usage.idle, inbox)
        self._unused = self._usage.unused()

    def _read_note(self) -> None:
        if self._unread:
            self._unread.finish()
            self._unread = None
            self.extras = [body for body, _ in self._swap.terms(self._swap.read(self._note))]
            self._resets = self._swap.follow_epochs()

    def slopes(self, stage: int) -> Slopes:
        self._read_note()
        slopes = Sums() if self._is_fused else Slopes()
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
