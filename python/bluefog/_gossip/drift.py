"""The exchange of drift correction, for any tensor library. docs/drift.md explains the method.

Each rank has a tracker t, the running mean of its corrected gradient g + c. An exchange mixes the
trackers, and adds the change d = W t - t to the correction c too. What one rank adds to c its peer
takes away, so c adds up to zero over the ranks, and their mean gradient is kept.

Under a hierarchical topology each rank exchanges only its shard with the other machines. The ranks
of a machine then take the mean of their trackers, which gives all of them each shard's change.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from bluefog._gossip.epoch import Epoch
from bluefog._gossip.exchanges import Call
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.shards import Carrier
from bluefog._gossip.tracker_swap import Header, TrackerSwap
from bluefog._group import Group
from bluefog._native import Codec, Operation, View, Weights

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
        self.name, self.epoch = name, Epoch(group)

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
        calls = [self.name, *(f"{self.name}{index}" for index in range(len(blocks)))]
        with self.swap(gossip, blocks, calls) as swap:
            carrier = swap.carrier
            try:
                coders = coders or [ShardCoder(gossip, each, carrier) for each in blocks]
                note = swap.note(self.name, idle, extra)
                named = zip(calls[1:], coders, strict=True)
                parcels = [swap.message(name, coder.message) for name, coder in named]
                gossip.exchanges.run_calls([it.call for it in (note, *parcels)])
                bodies = swap.read(note)
                for coder, parcel in zip(coders, parcels, strict=True):
                    coder.hear(swap.terms(parcel.inbox))
            except Exception:
                # The machine's other ranks may not have failed, and then wait for this one.
                if carrier.local_ranks is not None:
                    _machine_means(gossip, self.name, [it.tracker + 0 for it in blocks])
                raise
            spread_idle(idle, [body[: len(idle)] for body in bodies])
            if carrier.local_ranks is not None:
                others = [swap.headers[rank] for rank in carrier.local_ranks]
                self._share_in_machine(gossip, blocks, others)
            resets = swap.follow_epochs()
            for coder in coders:
                coder.add_change(resets)
        extras = [body[len(idle) :] for body, _ in swap.terms(bodies)]
        return Heard(extras, (1 + len(extras)) * carrier.carriers - 1)

    @contextmanager
    def swap(
        self, gossip: Gossip, blocks: Sequence[Blocks], calls: Iterable[str]
    ) -> Iterator[TrackerSwap]:
        """The block is one exchange, whose calls have these names."""
        if self.epoch.follow_job(gossip):
            _zero_corrections(blocks)
        try:
            with gossip.routing.rejecting(calls, both_ways=True):
                carrier = gossip.routing.carrier(gossip.round)
            yield TrackerSwap(gossip, carrier, self.epoch)
        except BaseException:
            # A peer may have completed the exchange, so the corrections may not cancel.
            self.epoch.number += 1
            _zero_corrections(blocks)
            raise

    def _share_in_machine(
        self, gossip: Gossip, blocks: Sequence[Blocks], others: Sequence[Header]
    ) -> None:
        """Make each change one that leads to the machine's mean of the changed trackers."""
        # All must be in one epoch for that. What a peer of an earlier one has given is void.
        if (epoch := max((it.epoch for it in others), default=0)) > self.epoch.number:
            self.epoch.number = epoch
            _zero_corrections(blocks)
            for each in blocks:
                each.change[...] = 0
        means = _machine_means(gossip, self.name, [it.tracker + it.change for it in blocks])
        for (tracker, _, change), mean in zip(blocks, means, strict=True):
            gossip.adapter.library.subtract(mean, tracker, out=change)


class ShardCoder:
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


def spread_idle(idle: Any, theirs: Sequence[Any]) -> None:
    """Update `idle` by one exchange, from the peers' own. See `DriftExchange.run`."""
    idle[:] = np.min([idle, *theirs], axis=0)
    idle += idle < UNUSED


def _machine_means(gossip: Gossip, name: str, arrays: list[Any]) -> list[Any]:
    """Overwrite each array with its mean over the machine's ranks, and return them."""
    group, alone = gossip.group, Weights(1.0, [], [], [])
    calls: list[Call] = []
    for array in arrays:
        rows = max(group.settings.fusion_threshold, 1 << 20) // (BLOCK * array.itemsize)
        for start in range(0, len(array), rows):
            view = gossip.adapter.view(array[start : start + rows], True)
            operation = Operation.sharded_neighbor_allreduce((view, None), alone, group.machines)
            calls.append((view, operation, f"{name}.machine{len(calls)}"))
    gossip.exchanges.run_calls(calls)
    return arrays
