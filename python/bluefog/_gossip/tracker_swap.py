"""The calls of one exchange of drift correction's trackers, and the weights that follow from them.

A *note* says who the sender is, and its *messages* hold the encoded trackers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bluefog._gossip.epoch import Epoch
from bluefog._gossip.exchanges import Call
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.shards import Carrier
from bluefog._native import Operation, Weights
from bluefog._tensors.adapter import adapter_for


class Header(NamedTuple):
    """The start of a note."""

    rank: int
    epoch: int
    round: int
    degree: int
    #: See `Carrier`.
    shard: int
    carriers: int


_HEADER_BYTES = 4 * len(Header._fields)


class Parcel(NamedTuple):
    #: Sends an array to some ranks, and fills the inbox with theirs.
    call: Call
    #: For an absent rank it gets a copy of the own array.
    inbox: list[Any]


class TrackerSwap:
    """Makes the calls, which its user runs."""

    def __init__(self, gossip: Gossip, carrier: Carrier, epoch: Epoch) -> None:
        self._gossip, self.carrier, self._epoch = gossip, carrier, epoch
        place = len(carrier.peers), carrier.shard, carrier.carriers
        self._own = Header(gossip.group.rank, epoch.number, gossip.round, *place)
        self._readers = [*carrier.peers, *(carrier.local_ranks or ())]
        #: After `read`: those of the peers, and of the machine's other ranks.
        self.headers: dict[int, Header] = {}
        #: After `read`: by their places in an inbox, the peers that count.
        self._weights: dict[int, float] = {}

    def _parcel(self, name: str, array: Any, ranks: Sequence[int]) -> Parcel:
        adapter, gossip, ends = adapter_for(array), self._gossip, [(rank, 1.0) for rank in ranks]
        inbox = [adapter.empty_like(array, gossip.group.job) for _ in ranks]
        own, *theirs = (adapter.view(each, True) for each in (array, *inbox))
        edges, per_edge = Weights(1.0, ends, ends, []), gossip.routing.counts_per_edge
        operation = Operation.neighbor_swap(own, theirs, edges, per_edge, self.carrier.draining)
        return Parcel((own, operation, name), inbox)

    def message(self, name: str, array: Any) -> Parcel:
        return self._parcel(name, array, self.carrier.peers)

    def note(self, name: str, *body: Any) -> Parcel:
        """`body` is arrays of bytes."""
        note = np.concatenate([np.array(self._own, np.uint32).view(np.uint8), *body])
        return self._parcel(name, note, self._readers)

    def read(self, note: Parcel) -> list[Any]:
        """Take in the notes that have come, and return their bodies."""
        own, peers = self._own, self.carrier.peers
        headers = [Header(*it[:_HEADER_BYTES].view(np.uint32).tolist()) for it in note.inbox]
        self.headers = dict(zip(self._readers, headers, strict=True))
        # These are Metropolis's. A shard's change is meant for all carriers, who then share it.
        self._weights = {
            place: min(header.carriers, own.carriers) / (1 + max(header.degree, own.degree))
            for place, header in enumerate(headers[: len(peers)])
            if header.rank != own.rank and (header.epoch, header.shard) == (own.epoch, own.shard)
        }
        return [it[_HEADER_BYTES:] for it in note.inbox]

    def terms(self, inbox: Sequence[Any]) -> list[tuple[Any, float]]:
        """What has come from the peers that count, with their weights."""
        return [(inbox[place], weight) for place, weight in self._weights.items()]

    def follow_epochs(self) -> bool:
        """Call this once, after `read`. Whether the corrections must start again from zero."""
        leads = {
            peer: header.round - self._own.round if header.rank == peer else None
            for peer, header in self.headers.items()
        }
        return self._epoch.follow_peers((it.epoch for it in self.headers.values()), leads)
