"""The exchange of drift correction, for any tensor library. docs/drift.md explains the method.

Each rank has a tracker t, the running mean of its corrected gradient g + c. An exchange mixes the
trackers, and adds the change d = W t - t to the correction c too. What one rank adds to c its peer
takes away, so c adds up to zero over the ranks, and their mean gradient is kept.

Under a hierarchical topology each rank exchanges only its shard with the other machines. The ranks
of a machine then take the mean of their trackers, which gives all of them each shard's change.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import numpy as np

from bluefog._gossip.epoch import Epoch
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.shards import Carrier
from bluefog._group import Group
from bluefog._native import Codec, Operation, View, Weights
from bluefog._tensors.adapter import adapter_for

#: The weight of the newest gradient in the tracker's running mean.
RATE = 0.2
#: The optimizer gets g + c + BOOST d: the gradient whose running mean is the mixed tracker.
BOOST = 1 / RATE - 1
#: After so many exchanges in which no rank has had its gradient, a parameter counts as unused.
UNUSED = 32
#: Trackers travel in four bits a number, with one scale for each `BLOCK` numbers.
BLOCK = 64
CODEC = Codec.four_bits()


class Blocks(NamedTuple):
    """Drift correction's state for many parameters: arrays with `BLOCK` columns."""

    tracker: Any
    correction: Any
    #: Where an exchange leaves d.
    change: Any


class _Header(NamedTuple):
    rank: int
    epoch: int
    round: int
    degree: int
    #: See `Carrier`.
    shard: int
    carriers: int


_HEADER_BYTES = 4 * len(_Header._fields)
_NOTHING = np.zeros(0, np.uint8)


class Heard(NamedTuple):
    """What an exchange has brought beside the trackers."""

    #: The `extra` of each peer that was there.
    extras: list[Any]
    #: How many other ranks' newest gradients are now in this rank's tracker.
    others: int


class Coder(Protocol):
    """Does the arithmetic of one exchange for some `Blocks`."""

    #: The encoded tracker.
    message: Any

    def hear(self, terms: list[tuple[Any, float]]) -> None:
        """Take the peers' messages, with their weights."""

    def add_change(self, resets: bool) -> None:
        """Add d to the tracker and the correction. If it `resets`, then zero the correction."""


def _zero_corrections(blocks: Sequence[Blocks]) -> None:
    for each in blocks:
        each.correction[...] = 0


class DriftExchange:
    """One optimizer's exchanges of trackers, along the edges of its `Gossip`."""

    def __init__(self, group: Group, name: str) -> None:
        self._name, self.epoch = name, Epoch(group)

    def run(
        self,
        gossip: Gossip,
        blocks: Sequence[Blocks],
        idle: Any = _NOTHING,
        extra: Any = _NOTHING,
        coders: Sequence[Coder] = (),
    ) -> Heard:
        """Exchange the trackers, and update `blocks` and `idle`. `idle` has a byte for each
        parameter: the exchanges since any rank had a gradient for it, as far as this rank knows.
        The bytes of `extra` go to the peers as they are. `coders` may bring a faster way, one for
        each of `blocks`, unless the topology is hierarchical."""
        if self.epoch.follow_job(gossip):
            _zero_corrections(blocks)
        try:
            return self._exchange(gossip, blocks, idle, extra, coders)
        except BaseException:
            # A peer may have completed the exchange, so the corrections may not cancel.
            self.epoch.number += 1
            _zero_corrections(blocks)
            raise

    def _exchange(
        self,
        gossip: Gossip,
        blocks: Sequence[Blocks],
        idle: Any,
        extra: Any,
        coders: Sequence[Coder],
    ) -> Heard:
        calls = [self._name, *(f"{self._name}{index}" for index in range(len(blocks)))]
        with gossip.routing.rejecting(calls, both_ways=True):
            carrier = gossip.routing.carrier(gossip.round)
        own = _Header(
            gossip.group.rank,
            self.epoch.number,
            gossip.round,
            len(carrier.peers),
            carrier.shard,
            carrier.carriers,
        )
        try:
            shards = coders or [_Shard(gossip, each, carrier) for each in blocks]
            headers, extras = _swap_trackers(gossip, calls, carrier, own, shards, idle, extra)
        except Exception:
            # The machine's other ranks may not have failed, and then wait for this one.
            if carrier.local_ranks is not None:
                _machine_means(gossip, self._name, [it.tracker + 0 for it in blocks])
            raise
        if carrier.local_ranks is not None:
            self._share_in_machine(gossip, blocks, [headers[it] for it in carrier.local_ranks])
        leads = {
            peer: header.round - own.round if header.rank == peer else None
            for peer, header in headers.items()
        }
        resets = self.epoch.follow_peers((it.epoch for it in headers.values()), leads)
        for shard in shards:
            shard.add_change(resets)
        return Heard(extras, (1 + len(extras)) * carrier.carriers - 1)

    def _share_in_machine(
        self, gossip: Gossip, blocks: Sequence[Blocks], others: Sequence[_Header]
    ) -> None:
        """Make each change one that leads to the machine's mean of the changed trackers."""
        # All must be in one epoch for that. What a peer of an earlier one has given is void.
        if (epoch := max((it.epoch for it in others), default=0)) > self.epoch.number:
            self.epoch.number = epoch
            _zero_corrections(blocks)
            for each in blocks:
                each.change[...] = 0
        means = _machine_means(gossip, self._name, [it.tracker + it.change for it in blocks])
        for (tracker, _, change), mean in zip(blocks, means, strict=True):
            gossip.adapter.library.subtract(mean, tracker, out=change)


class _Shard:
    """The `Coder` for any device. It encodes the rows that this rank exchanges."""

    def __init__(self, gossip: Gossip, blocks: Blocks, carrier: Carrier) -> None:
        """Encodes them. NaNs and infinities in the whole tracker are first set to zero."""
        self._adapter, self._exchanges = gossip.adapter, gossip.exchanges
        self._blocks, tracker = blocks, blocks.tracker
        gossip.adapter.zero_unless_finite(tracker)
        self._rows = carrier.rows(len(tracker))
        own, longest = (
            self._view(tracker[self._rows]),
            tracker[: self._rows.stop - self._rows.start],
        )
        self._used = CODEC.message_len(own)
        self.message = self._adapter.bytes_beside(tracker, CODEC.message_len(self._view(longest)))
        self.message[self._used :] = 0
        self._exchanges.complete(own, CODEC.encode(own, self._read(self.message), 0))

    def _view(self, array: Any) -> View:
        return self._adapter.view(array, True)

    def _read(self, message: Any) -> View:
        return self._view(message[: self._used])

    def hear(self, terms: list[tuple[Any, float]]) -> None:
        """Set the change to the weighted sum of the peers' trackers minus the own, all decoded."""
        self._blocks.change[...] = 0
        views = [(self._read(message), weight) for message, weight in terms]
        view = self._view(self._blocks.change[self._rows])
        self._exchanges.complete(view, CODEC.add(view, views, self._read(self.message)))

    def add_change(self, resets: bool) -> None:
        tracker, correction, change = self._blocks
        tracker += change
        correction += change
        if resets:
            correction[...] = 0


def _swap_trackers(
    gossip: Gossip,
    calls: Sequence[str],
    carrier: Carrier,
    own: _Header,
    shards: Sequence[Coder],
    idle: Any,
    extra: Any,
) -> tuple[dict[int, _Header], list[Any]]:
    """Give each shard the peers' trackers, and update `idle`. Returns each peer's header,
    and that of each other rank of the machine. An absent one's is a copy of this rank's. Also
    returns the `extra` of each peer that counted."""
    peers, readers = carrier.peers, [*carrier.peers, *(carrier.local_ranks or ())]
    note = np.concatenate([np.array(own, np.uint32).view(np.uint8), idle, extra])
    notes = [np.empty_like(note) for _ in readers]
    job, messages = gossip.group.job, [shard.message for shard in shards]
    inboxes = [[gossip.adapter.empty_like(message, job) for _ in peers] for message in messages]
    swaps = [(note, notes, readers), *zip(messages, inboxes, repeat(peers))]
    gossip.exchanges.run_calls(
        [_swap(gossip, carrier, name, *swap) for name, swap in zip(calls, swaps, strict=True)]
    )

    headers = [_Header(*theirs[:_HEADER_BYTES].view(np.uint32).tolist()) for theirs in notes]
    # The weights are Metropolis's. A shard's change is meant for all carriers, who then share it.
    weights = {
        place: min(header.carriers, own.carriers) / (1 + max(header.degree, own.degree))
        for place, header in enumerate(headers[: len(peers)])
        if header.rank != own.rank and (header.epoch, header.shard) == (own.epoch, own.shard)
    }
    for shard, inbox in zip(shards, inboxes, strict=True):
        shard.hear([(inbox[place], weight) for place, weight in weights.items()])
    end = _HEADER_BYTES + len(idle)
    idle[:] = np.min([each[_HEADER_BYTES:end] for each in (note, *notes)], axis=0)
    idle += idle < UNUSED
    return dict(zip(readers, headers, strict=True)), [notes[place][end:] for place in weights]


def _machine_means(gossip: Gossip, name: str, arrays: list[Any]) -> list[Any]:
    """Overwrite each array with its mean over the machine's ranks, and return them."""
    group, alone = gossip.group, Weights(1.0, [], [], [])
    calls: list[tuple[View, Operation, str]] = []
    for array in arrays:
        rows = max(group.settings.fusion_threshold, 1 << 20) // (BLOCK * array.itemsize)
        for start in range(0, len(array), rows):
            view = gossip.adapter.view(array[start : start + rows], True)
            operation = Operation.sharded_neighbor_allreduce((view, None), alone, group.machines)
            calls.append((view, operation, f"{name}.machine{len(calls)}"))
    gossip.exchanges.run_calls(calls)
    return arrays


def _swap(
    gossip: Gossip,
    carrier: Carrier,
    name: str,
    message: Any,
    inbox: Sequence[Any],
    peers: Sequence[int],
) -> tuple[View, Operation, str]:
    """The call that sends the message to all the peers, and fills the inbox with theirs."""
    ends = [(peer, 1.0) for peer in peers]
    own, *theirs = (adapter_for(each).view(each, True) for each in (message, *inbox))
    edges, per_edge = Weights(1.0, ends, ends, []), gossip.routing.counts_per_edge
    return own, Operation.neighbor_swap(own, theirs, edges, per_edge, carrier.draining), name
