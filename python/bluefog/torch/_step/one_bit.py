"""The exchange of `OneBitGossip`: a bit for each number, with one peer, in the background.

The two ends of an edge keep the same *reference* r, near their parameters. Each sends the signs of
y - r, and adds the mean of the two messages to r. So what a message leaves out is sent later.

A *tag* tells whether both ends still have the same reference. Ends that find two tags ignore the
messages, and mix exactly when they next meet. No other rank needs to know.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bluefog._gossip.epoch import Epoch, place_in
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.swap import Swap
from bluefog._group.calls import Handle
from bluefog._native import Codec
from bluefog.torch._step.gain import Gain
from bluefog.torch._step.local import LocalStep
from bluefog.torch._tensors.norms import lengths

_CODEC = Codec.sign(1024)
#: A parameter whose step is shorter than this part of y - r counts as slowed down in proportion.
_SLOW = 1 / 8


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
        #: The peers to mix with exactly. They will wait for that, even if this rank loads a state.
        self._estranged: set[int] = set()
        self._flight: _Flight | None = None
        #: Set if the buffers hold a pull. For each, a gradient's length per length of y - r.
        self.scales: list[float] | None = None
        #: Set if the references, or the corrections, must start again.
        self.is_lost = self.has_new_epoch = True

    def drop(self) -> None:
        """Forget the exchange under way. All ranks do so together."""
        self._flight = self.scales = None
        self._estranged.clear()

    def follow_job(self) -> None:
        self.is_lost |= self._epoch.follow_job(self._gossip)

    def restart(self, step: LocalStep) -> None:
        """Take x for all references. Peers that have the same x then need no exact mix."""
        self._epoch.number += 1
        self.scales, self.is_lost, self.has_new_epoch = None, False, True
        step.forget(*(it for it in self._gossip.kept.names() if it.startswith("reference")))
        routing, tag = self._gossip.routing, 0
        for x in step.parameters():
            tag = zlib.crc32(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(), tag)
        rounds = map(routing.fixed_edges, range(routing.topology().period or 1))
        self._tags = {peer: tag for _, edges, _ in rounds for peer, _ in edges}
        for peer in self._tags:
            step.state(f"reference{peer}", torch.clone)

    def start(self, step: LocalStep, buffers: list[Tensor], sizes: Sequence[float]) -> None:
        """Send y = x + buffers. `sizes` are the norms of the gradients."""
        gossip, xs = self._gossip, step.parameters()
        edges, references, tag = gossip.routing.fixed_edges(gossip.round)[1], [], -1
        steps = np.array(lengths(buffers))
        for peer, _ in edges:
            references = step.state(f"reference{peer}", torch.clone)
            if peer in self._estranged:
                self._mix_exactly(xs, peer, references)
            tag = self._tags.pop(peer, -1 - gossip.group.rank)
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

    def _mix_exactly(self, xs: list[Tensor], peer: int, references: list[Tensor]) -> None:
        gossip = self._gossip
        self._estranged.remove(peer)
        for reference, x in zip(references, xs, strict=True):
            reference.copy_(x)
        # Calls are counted by name, and only these two ranks make this one.
        name = f"exact{sorted([peer, gossip.group.rank])}"
        [(_, weight, gaps)] = gossip.start_swap(name, references, None, keep=False).differences()
        for x, reference, gap in zip(xs, references, gaps, strict=True):
            gossip.adapter.zero_unless_finite(gap)
            x.add_(gap, alpha=weight)
            reference.add_(gap, alpha=0.5)
        self._tags[peer] = gossip.round

    @torch.no_grad()
    def land(self) -> None:
        """Wait for the exchange, if any. It changes no parameter, and sends nothing."""
        flight, self._flight = self._flight, None
        if not flight:
            return
        try:
            flight.swap.wait()
            answers = flight.answer.wait().view(flight.note.dtype)
        except BaseException:
            self.is_lost = True
            raise
        for peer, weight in flight.edges:
            own, theirs = flight.note, answers[0] if len(answers) else None
            lead = None if theirs is None else int(theirs["round"] - own["round"])
            is_restart = self._epoch.follow_peers(answers["epoch"].tolist(), {peer: lead})
            self.has_new_epoch |= is_restart
            if theirs is None:
                self._tags[peer] = int(own["tag"])
            elif theirs["tag"] != own["tag"]:
                self._estranged.add(peer)
            else:
                self._take_in(flight, theirs, weight)
                self._tags[peer] = zlib.crc32(own["tag"].tobytes())

    def _take_in(self, flight: _Flight, theirs: Any, weight: float) -> None:
        own, group = flight.note, self._gossip.group
        flight.swap.overwrite(0.5, 0.5)
        for reference, mean in zip(flight.references, flight.buffers, strict=True):
            reference.add_(mean)
        flight.swap.overwrite(-weight, weight)
        self.gain.hear([theirs["signs"]], 1 / (group.size - len(group.view.lost)))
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
            "flags": [self.is_lost, self.has_new_epoch],
            "gain": self.gain.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        self.land()
        self.is_lost = True
        if saved:
            self.gain.load_state_dict(saved["gain"])
            self._epoch.number = saved["epoch"]
        # Programs written for DDP give all ranks one rank's state, and resume at any size.
        if saved and saved["place"] == place_in(self._gossip.group):
            self._tags, self.scales = dict(saved["tags"]), saved["scales"]
            self.is_lost, self.has_new_epoch = saved["flags"]
