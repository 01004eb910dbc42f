"""A *swap* sends tensors to the neighbours, perhaps encoded, and computes theirs minus ours.

The *pull* is the weighted sum of those differences: adding it to a rank's tensors mixes them.
Two ranks on a symmetric edge find exactly opposite differences, whatever was rounded on the way.
That is what keeps sums over ranks from drifting.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from bluefog import _native
from bluefog._gossip.buckets import Bucket, Buckets, Tensor, storing
from bluefog._gossip.exchanges import Exchanges, Finish
from bluefog._native import Codec, Operation, View
from bluefog._tensors.adapter import adapter_for


class Difference(NamedTuple):
    """One in-neighbour's tensors minus this rank's. An absent neighbour's are zero."""

    rank: int
    #: That neighbour's weight in this round.
    weight: float
    #: They are overwritten by the next exchange under the same name.
    tensors: list[Tensor]


class _Plain:
    """A bucket that travels as it is, on any device."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def pack(self, sources: int, seed: int) -> tuple[View, list[View]]:
        """The own message, and room for the others'."""
        return self._bucket.view, [self._bucket.spare(i)[1] for i in range(sources)]

    def difference(self, source: int) -> list[Tensor]:
        """That source's tensors minus this rank's. Call it at most once in an exchange."""
        theirs = self._bucket.spare(source)[0]
        self._bucket.adapter.add(theirs, self._bucket.dense, -1)
        return theirs

    def add_pull(self, target: Bucket, weights: Sequence[float]) -> None:
        differences = [self.difference(source) for source in range(len(weights))]
        for tensors, weight in zip(differences, weights, strict=True):
            target.adapter.add(target.dense, tensors, weight)


class _Encoded:
    """A bucket that travels as a shorter message, which is made on the bucket's own device."""

    def __init__(self, bucket: Bucket, codec: Codec, exchanges: Exchanges) -> None:
        self._bucket, self._codec = bucket, codec
        self._own = self._new_message()
        self._complete = partial(exchanges.complete, self._own)
        self._theirs: list[View] = []

    def _new_message(self) -> View:
        bucket = self._bucket
        memory = bucket.adapter.bytes_beside(bucket.dense[0], self._codec.message_len(bucket.view))
        return bucket.adapter.bucket_view([memory], bucket.layout)

    def pack(self, sources: int, seed: int) -> tuple[View, list[View]]:
        self._complete(self._codec.encode(self._bucket.view, self._own, seed))
        self._theirs += [self._new_message() for _ in range(len(self._theirs), sources)]
        return self._own, self._theirs[:sources]

    def difference(self, source: int) -> list[Tensor]:
        tensors, view = self._bucket.spare(source)
        for tensor in tensors:
            tensor[...] = 0
        self._complete(self._codec.add(view, [(self._theirs[source], 1.0)], self._own))
        return tensors

    def add_pull(self, target: Bucket, weights: Sequence[float]) -> None:
        terms = list(zip(self._theirs, weights, strict=False))
        self._complete(self._codec.add(target.view, terms, self._own))

    def overwrite(self, own: float, theirs: float) -> None:
        for tensor in self._bucket.dense:
            tensor[...] = 0
        terms = [(self._own, own), (self._theirs[0], theirs)]
        self._complete(self._codec.add(self._bucket.view, terms, None))

    def subtract_own(self) -> None:
        self._complete(self._codec.add(self._bucket.view, [(self._own, -1.0)], None))


def is_encoded(tensor: Tensor) -> bool:
    """Whether a codec applies. Numbers of two bytes travel as they are."""
    return adapter_for(tensor).is_float(tensor) and tensor.real.itemsize >= 4


class Swap:
    """The buffers for one list of tensors. After `start`: `differences`, a pull or `wait`."""

    def __init__(self, buckets: Buckets, codec: Codec | None, exchanges: Exchanges) -> None:
        self.buckets, self._exchanges = buckets, exchanges
        self._parts = {
            b: _Encoded(b, codec, exchanges) if codec and is_encoded(b.dense[0]) else _Plain(b)
            for b in self.buckets
        }
        self._sources: list[tuple[int, float]] = []
        self._operations: list[_native.Pending] = []

    def start(
        self, edges: _native.Weights, per_edge: bool, seed: tuple[int, int], is_awaited: bool
    ) -> None:
        """`seed` is for a codec that rounds at random. For `is_awaited` see `Exchanges.start`."""
        self._sources, numbers = edges.sources, itertools.count()

        def operation(bucket: Bucket) -> Operation:
            own_seed = hash((*seed, next(numbers))) % 2**64
            own, theirs = self._parts[bucket].pack(len(self._sources), own_seed)
            return Operation.neighbor_swap(own, theirs, edges, per_edge)

        self._operations = self._exchanges.start(self.buckets, operation, is_awaited)

    def wait(self) -> None:
        self._exchanges.finish(self.buckets, self._operations)

    def differences(self) -> list[Difference]:
        self.wait()
        parts = self._parts.values()
        return [
            Difference(rank, weight, self.buckets.in_order(it.difference(source) for it in parts))
            for source, (rank, weight) in enumerate(self._sources)
        ]

    def add_pull(self, targets: Buckets) -> None:
        """Add the pull to `targets`, which are this swap's buckets or have the same layout."""
        weights = [weight for _, weight in self._sources]
        target_of = dict(zip(self.buckets, targets, strict=True))

        def add(bucket: Bucket) -> None:
            target = target_of[bucket]
            target.load()
            self._parts[bucket].add_pull(target, weights)
            written.append(target)

        with storing() as written:
            self._exchanges.finish(self.buckets, self._operations, add)

    def pulls(self) -> list[tuple[Bucket, Finish]]:
        """For each bucket, a function that waits for its pull and adds it."""
        weights = [weight for _, weight in self._sources]
        return self._exchanges.one_by_one(
            self.buckets, self._operations, lambda it: self._parts[it].add_pull(it, weights)
        )

    def overwrite(self, own: float, theirs: float) -> None:
        """After `wait`: make the tensors a weighted sum of the own message and the only source's,
        both decoded. Two ranks whose weights mirror each other get the same bits."""
        for bucket, part in self._parts.items():
            if isinstance(part, _Encoded):
                part.overwrite(own, theirs)
                bucket.store()

    def keep_remainder(self) -> None:
        """Subtract the sent messages from the tensors, which leaves the compression error."""
        for bucket, part in self._parts.items():
            assert isinstance(part, _Encoded)
            part.subtract_own()
            bucket.store()
