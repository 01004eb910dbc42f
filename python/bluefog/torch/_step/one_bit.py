"""The exchange of `OneBitGossip`: a bit for each number, with one peer, in the background.

The two ends of an edge keep the same *reference* r, near their parameters. Each sends the signs of
y - r, and adds the mean of the two messages to r. So what a message leaves out is sent later.

A *tag* tells whether both ends still have the same reference. Ends that find two tags ignore the
messages, and drop their tags. Ends that both have none mix exactly. No other rank needs to know.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bluefog._gossip.buckets import overwrite_packed
from bluefog._gossip.epoch import Epoch, place_in
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.swap import Swap
from bluefog._group.calls import Handle
from bluefog._native import Codec
from bluefog.torch._step.gain import Gain
from bluefog.torch._step.local import LocalStep
from bluefog.torch._tensors.norms import length, lengths

_CODEC = Codec.sign(1024)
#: A parameter whose step is shorter than this part of y - r counts as slowed down in proportion.
_SLOW = 1 / 8
#: A move is far if it exceeds so many steps, and this part of the parameters.
_FAR, _NEGLIGIBLE = 32, 1e-3
_NO_TAG = -1


class _Flight(NamedTuple):
    #: The peer and its weight, unless this rank sits the round out.
    edges: list[tuple[int, float]]
    swap: Swap
    #: Hold y - r, and get the pull.
    buffers: list[Tensor]
    references: list[Tensor]
    note: Any
    answer: Handle[Any]


def _note_type(parameters: int, signs: int) -> np.dtype[np.void]:
    """`sizes` are the norms of the gradients, and `distances` those of y - r."""
    counters = [(name, np.int64) for name in ("round", "epoch", "tag")]
    norms = [(name, np.float32, parameters) for name in ("sizes", "distances")]
    return np.dtype([*counters, *norms, ("signs", np.uint8, signs)])


class OneBitExchange:
    """Call `start` after a step, and `land` before the next `start`."""

    def __init__(self, gossip: Gossip, inner: torch.optim.Optimizer) -> None:
        self._gossip, self._epoch, self.gain = gossip, Epoch(gossip.group), Gain(inner)
        self._tags: dict[int, int] = {}
        self._flight: _Flight | None = None
        #: The length of the inner step before the last exchange.
        self._stride = 0.0
        #: Set if the buffers hold a pull. For each, a gradient's length per length of y - r.
        self.scales: list[float] | None = None
        #: Set if the references, or the corrections, must start again.
        self.must_restart = self.has_new_epoch = True

    def drop(self) -> None:
        """Forget the exchange under way. All ranks do so together."""
        self._flight = self.scales = None

    def follow_job(self) -> None:
        self.must_restart |= self._epoch.follow_job(self._gossip)

    def _is_far(self, moves: list[Tensor], xs: list[Tensor]) -> bool:
        """Whether signs would take long to carry these changes of the parameters."""
        return length(moves) > max(_FAR * self._stride, _NEGLIGIBLE * length(xs))

    def follow_writes(self, step: LocalStep, written: list[Tensor]) -> None:
        """The program has written to these parameters."""
        if written and self._tags and not self.must_restart:
            name, kept = f"reference{min(self._tags)}", self._gossip.kept
            olds = [(x, old) for x in written if (old := kept.find(name, x)) is not None]
            moves = [(x - old.to(x.device)).nan_to_num_(0, 0, 0) for x, old in olds]
            self.must_restart = self._is_far(moves, step.parameters())

    def restart(self, step: LocalStep) -> None:
        """Take x for all references. Peers that have the same x then need no exact mix."""
        self._epoch.number += 1
        self.scales, self.must_restart, self.has_new_epoch = None, False, True
        step.forget(*(it for it in self._gossip.kept.names() if it.startswith("reference")))
        routing, tag = self._gossip.routing, 0
        for x in step.parameters():
            memory = x.detach().cpu().contiguous().view(-1).view(torch.uint8)
            tag = zlib.crc32(memory.numpy().data, tag)
        rounds = map(routing.fixed_edges, range(routing.topology().period or 1))
        # An edge that is due to mix exactly stays so, or frequent restarts would stop all mixing.
        due = {peer for peer, old in self._tags.items() if old == _NO_TAG}
        peers = (peer for _, edges, _ in rounds for peer, _ in edges)
        self._tags = {peer: _NO_TAG if peer in due else tag for peer in peers}
        for peer in self._tags:
            step.state(f"reference{peer}", torch.clone)

    def start(self, step: LocalStep, buffers: list[Tensor], sizes: Sequence[float]) -> None:
        """Send y = x + buffers. `sizes` are the norms of the gradients."""
        gossip, xs = self._gossip, step.parameters()
        edges, references, tag = gossip.routing.fixed_edges(gossip.round)[1], [], _NO_TAG
        steps = np.array(lengths(buffers))
        self._stride = math.hypot(*steps)
        if not edges:
            self.gain.hear([], self._share())
        for peer, _ in edges:
            references = step.state(f"reference{peer}", torch.clone)
            tag, self._tags[peer] = self._tags.get(peer, _NO_TAG), _NO_TAG
            for buffer, x, reference in zip(buffers, xs, references, strict=True):
                # A parameter may hold infinities by design, as a mask does.
                gossip.adapter.zero_unless_finite(buffer.add_(x - reference))
        distances, signs = np.array(lengths(buffers)), self.gain.note()
        # A correction cannot bring together parameters that hardly move, so it would only grow.
        paces = np.minimum(steps / _SLOW / np.maximum(distances, 1e-300), 1)
        fields = gossip.round, self._epoch.number, tag, sizes * paces, distances, signs
        note, peers = np.array([fields], _note_type(len(xs), len(signs))), list(dict(edges))
        answer = gossip.group.neighbor_allgather_nonblocking(
            note.view(np.uint8), src_ranks=peers, dst_ranks=peers, name=f"{gossip.name}.note"
        )
        swap = gossip.start_swap("signs", buffers, _CODEC, is_awaited=False)
        self._flight = _Flight(edges, swap, buffers, references, note[0], answer)
        if edges and tag == _NO_TAG:
            for theirs in self.land():
                if theirs["tag"] == _NO_TAG:
                    self._mix_exactly(xs, references, *edges[0])
                    self._tags[peers[0]] = gossip.round + int(theirs["round"])

    def _mix_exactly(
        self, xs: list[Tensor], references: list[Tensor], peer: int, weight: float
    ) -> None:
        """The references become the mean of the two ranks' x."""
        group = self._gossip.group
        # Calls are counted by name, and only these two ranks make this one.
        name = f"{self._gossip.name}.exact{sorted([peer, group.rank])}"
        for reference, x in zip(references, xs, strict=True):
            reference.copy_(x)
        overwrite_packed(references, lambda it: it.copy_(group.pair_gossip(it, peer, name=name)))
        gaps = [(mean - x).nan_to_num_(0, 0, 0) for x, mean in zip(xs, references, strict=True)]
        for x, gap in zip(xs, gaps, strict=True):
            x.add_(gap, alpha=2 * weight)
        if self._is_far(gaps, xs):
            self._tags = dict.fromkeys(self._tags, _NO_TAG)

    def _share(self) -> float:
        return 1 / (self._gossip.group.size - len(self._gossip.group.view.lost))

    @torch.no_grad()
    def land(self) -> Any:
        """Wait for the exchange, if any, and return the notes that have come. This changes no
        parameter, and sends nothing."""
        flight, self._flight = self._flight, None
        if not flight:
            return []
        try:
            flight.swap.wait()
            answers = flight.answer.wait().view(flight.note.dtype)
        except BaseException:
            self.must_restart = True
            raise
        for peer, weight in flight.edges:
            own, theirs = flight.note, answers[0] if len(answers) else None
            lead = None if theirs is None else int(theirs["round"] - own["round"])
            is_restart = self._epoch.follow_peers(answers["epoch"].tolist(), {peer: lead})
            self.has_new_epoch |= is_restart
            if theirs is None:
                self._tags[peer] = int(own["tag"])
            elif theirs["tag"] == own["tag"] != _NO_TAG:
                self._take_in(flight, theirs, weight)
                self._tags[peer] = zlib.crc32(own["tag"].tobytes())
        return answers

    def _take_in(self, flight: _Flight, theirs: Any, weight: float) -> None:
        own = flight.note
        flight.swap.overwrite(0.5, 0.5)
        for reference, mean in zip(flight.references, flight.buffers, strict=True):
            reference.add_(mean)
        flight.swap.overwrite(-weight, weight)
        self.gain.hear([theirs["signs"]], self._share())
        with np.errstate(all="ignore"):
            scales = (own["sizes"] + theirs["sizes"]) / (own["distances"] + theirs["distances"])
        self.scales = (np.nan_to_num(scales, posinf=0) * (own["epoch"] == theirs["epoch"])).tolist()

    def state_dict(self) -> dict[str, Any]:
        self.land()
        return {
            "place": place_in(self._gossip.group),
            "epoch": self._epoch.number,
            "tags": dict(self._tags),
            "scales": self.scales,
            "stride": self._stride,
            "flags": [self.must_restart, self.has_new_epoch],
            "gain": self.gain.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        self.land()
        self.must_restart = True
        if saved:
            self.gain.load_state_dict(saved["gain"])
            self._epoch.number = saved["epoch"]
        # Programs written for DDP give all ranks one rank's state, and resume at any size.
        if saved and saved["place"] == place_in(self._gossip.group):
            self._tags, self.scales = dict(saved["tags"]), saved["scales"]
            self._stride = saved["stride"]
            self.must_restart, self.has_new_epoch = saved["flags"]
