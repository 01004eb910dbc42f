"""The exchange of drift correction, for any tensor library. docs/drift.md explains the method.

Each rank has a tracker t, the running mean of its corrected gradient g + c. An exchange mixes the
trackers, and adds the change d = W t - t to the correction c too. What one rank adds to c its peer
takes away, so c adds up to zero over the ranks, and their mean gradient is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bluefog import _native
from bluefog._gossip import four_bits
from bluefog._gossip.exchanges import wait_for_all
from bluefog._gossip.gossip import Gossip
from bluefog._group import Group
from bluefog._tensors.adapter import adapter_for

#: The weight of the newest gradient in the tracker's running mean.
RATE = 0.2
#: The optimizer gets g + c + BOOST d: the gradient whose running mean is the mixed tracker.
BOOST = 1 / RATE - 1
#: After so many exchanges in which no rank has had its gradient, a parameter counts as unused.
UNUSED = 32


class Blocks(NamedTuple):
    """Drift correction's state for many parameters: arrays with `four_bits.BLOCK` columns."""

    tracker: Any
    correction: Any
    #: Where an exchange leaves d.
    change: Any


class _Header(NamedTuple):
    rank: int
    epoch: int
    round: int
    degree: int


_HEADER_BYTES = 4 * len(_Header._fields)


class DriftExchange:
    """One optimizer's exchanges of trackers, along the edges of its `Gossip`.

    When a rank leaves, or loads another's state, the corrections no longer add up to zero. The rank
    that notices zeroes its correction and increments its *epoch*. Only ranks of the same epoch mix
    their trackers, and a rank that meets a later epoch zeroes its correction and adopts that epoch.
    So the sum is zero again once the epoch has spread, with no collective.
    """

    def __init__(self, group: Group, name: str) -> None:
        self._name, self.epoch, self._view = name, 0, group.view.number
        #: By how many rounds each peer was ahead when last met; None if it was absent.
        self._leads: dict[int, int | None] = {}

    def restart(self, blocks: Sequence[Blocks], epoch: int) -> None:
        self.epoch = epoch
        for each in blocks:
            each.correction[...] = 0

    def run(self, gossip: Gossip, blocks: Sequence[Blocks], idle: Any) -> None:
        """Exchange the trackers, and update `blocks` and `idle`. `idle` has a byte for each
        parameter: the exchanges since any rank had a gradient for it, as far as this rank knows."""
        if self._view != (view := gossip.group.view.number):
            self._view = view
            self.restart(blocks, self.epoch + 1)
        try:
            self._exchange(gossip, blocks, idle)
        except BaseException:
            # A peer may have completed the exchange, so the corrections may not cancel.
            self.restart(blocks, self.epoch + 1)
            raise

    def _exchange(self, gossip: Gossip, blocks: Sequence[Blocks], idle: Any) -> None:
        xp = gossip.adapter.library
        calls = [self._name, *(f"{self._name}{index}" for index in range(len(blocks)))]
        with gossip.routing.rejecting(calls, both_ways=True):
            peers = gossip.routing.peers(gossip.round)
        own = _Header(gossip.group.rank, self.epoch, gossip.round, len(peers))
        messages = [four_bits.new_message(xp, each.tracker) for each in blocks]
        for each, message in zip(blocks, messages, strict=True):
            four_bits.encode(xp, each.tracker, message)
        note = np.concatenate([np.array(own, np.uint32).view(np.uint8), idle])
        notes = [np.empty_like(note) for _ in peers]
        inboxes = [[xp.empty_like(message) for _ in peers] for message in messages]
        _swap(gossip, calls, [note, *messages], [notes, *inboxes], peers)

        headers = [_Header(*theirs[:_HEADER_BYTES].view(np.uint32).tolist()) for theirs in notes]
        # An absent peer's note is a copy of this rank's. The weights are Metropolis's.
        weights = {
            place: 1 / (1 + max(header.degree, own.degree))
            for place, header in enumerate(headers)
            if header.rank != own.rank and header.epoch == own.epoch
        }
        for (tracker, correction, change), message, inbox in zip(
            blocks, messages, inboxes, strict=True
        ):
            others = [(inbox[place], weight) for place, weight in weights.items()]
            four_bits.weigh_differences(xp, message, others, change)
            tracker += change
            correction += change
        idle[:] = np.min([each[_HEADER_BYTES:] for each in (note, *notes)], axis=0)
        idle += idle < UNUSED
        self._follow_epoch(blocks, own, dict(zip(peers, headers, strict=True)))

    def _follow_epoch(
        self, blocks: Sequence[Blocks], own: _Header, headers: dict[int, _Header]
    ) -> None:
        leads = {
            peer: header.round - own.round if header.rank == peer else None
            for peer, header in headers.items()
        }
        has_changed = any(self._leads.get(peer, 0) != lead for peer, lead in leads.items())
        self._leads |= leads
        epoch = max(header.epoch for header in (own, *headers.values())) + has_changed
        if epoch != self.epoch:
            self.restart(blocks, epoch)


def _swap(
    gossip: Gossip,
    names: Sequence[str],
    messages: Sequence[Any],
    inboxes: Sequence[Sequence[Any]],
    peers: Sequence[int],
) -> None:
    """Send each message to all the peers, and fill its inbox with theirs."""
    ends = [(peer, 1.0) for peer in peers]
    edges, per_edge = _native.Weights(1.0, ends, ends, []), gossip.routing.counts_per_edge
    started = []
    for name, message, inbox in zip(names, messages, inboxes, strict=True):
        own, *theirs = (adapter_for(each).view(each, True) for each in (message, *inbox))
        operation = _native.Operation.neighbor_swap(own, theirs, edges, per_edge)
        started.append(gossip.group.job.start(operation, name))
    wait_for_all(started)
