"""Groups many tensors into a few *buckets*, each of which travels as one operation.

`Buckets` gives the engine the tensors' addresses: nothing is copied, but the tensors can no longer
be resized. `overwrite_packed` copies them instead. That suits a one-off call on a whole model,
whose buffers must stay resizable, and may be laid out differently on each rank.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeAlias

from bluefog import _native
from bluefog._group import Group
from bluefog._tensors.adapter import Adapter, adapter_for

#: A tensor of any library that has an adapter.
Tensor: TypeAlias = Any

#: The bucket size of `overwrite_packed`. It is a constant, since all ranks must use the same.
PACKED_BYTES = 4 << 20


def _partition(
    tensors: Sequence[Tensor], kind: Callable[[Tensor], object], limit: Callable[[Tensor], float]
) -> Iterator[list[int]]:
    """For each bucket, the positions of its tensors: of one kind, and at most `limit` bytes
    together unless there is only one."""
    filling: dict[object, tuple[list[int], int]] = {}
    for position, tensor in enumerate(tensors):
        bucket, size = filling.get(key := kind(tensor), ([], 0))
        if bucket and size + tensor.nbytes > limit(tensor):
            yield bucket
            bucket, size = [], 0
        bucket.append(position)
        filling[key] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def overwrite_packed(tensors: Iterable[Tensor], change: Callable[[Tensor], object]) -> None:
    """Call `change` on each bucket as one flat tensor, and copy its writes back to the tensors."""
    tensors = [tensor for tensor in tensors if tensor.nbytes]
    for positions in _partition(tensors, lambda it: it.dtype, lambda _: PACKED_BYTES):
        bucket = [tensors[position] for position in positions]
        adapter = adapter_for(bucket[0])
        dense = [adapter.dense(tensor, True) for tensor in bucket]
        flat, start = adapter.flattened(dense), 0
        change(flat)
        if len(bucket) == 1:
            adapter.commit(bucket[0], dense[0])
            continue
        for tensor in bucket:
            end = start + tensor.nbytes // tensor.itemsize
            adapter.commit(tensor, flat[start:end].reshape(tensor.shape))
            start = end


def _are_disjoint(adapter: Adapter[Tensor], tensors: Iterable[Tensor]) -> bool:
    spans = sorted((adapter.address(tensor), tensor.nbytes) for tensor in tensors if tensor.nbytes)
    return all(start + length <= after for (start, length), (after, _) in pairwise(spans))


def refuse_overlaps(adapter: Adapter[Tensor], tensors: Sequence[Tensor]) -> None:
    """Raise if the tensors overlap, since adding to each would change shared elements twice."""
    if not _are_disjoint(adapter, (it for it in tensors if adapter.memory_order(it) is not None)):
        raise ValueError(
            "this algorithm or compression cannot train parameters that share only a part of their "
            "memory; use the default algorithm, or make the shared part one parameter"
        )


class Bucket:
    """Tensors of one dtype and device. The engine works on the list `dense`, which holds each
    tensor itself, or a *staging buffer*: a copy of a tensor that the engine cannot use in place."""

    def __init__(
        self,
        name: str,
        tensors: list[Tensor],
        dense: list[Tensor],
        layout: int,
        adapter: Adapter[Tensor],
        job: _native.Job,
    ) -> None:
        self.name, self.tensors, self.dense, self.layout = name, tensors, dense, layout
        self.adapter, self._job = adapter, job
        self.view = adapter.bucket_view(dense, layout)
        self._spares: dict[int, tuple[list[Tensor], _native.View]] = {}
        staged = [pair for pair in zip(tensors, dense, strict=True) if pair[0] is not pair[1]]
        self._staged, self._buffers = [t for t, _ in staged], [d for _, d in staged]

    @property
    def is_in_place(self) -> bool:
        """Whether it has no staging buffer."""
        return not self._staged

    def new_buffers(self) -> tuple[list[Tensor], _native.View]:
        """Room for a result that must not overwrite the tensors."""
        buffers = [self.adapter.buffer_like(tensor, self._job) for tensor in self.dense]
        return buffers, self.adapter.bucket_view(buffers, self.layout)

    def spare(self, number: int = 0) -> tuple[list[Tensor], _native.View]:
        """As `new_buffers`, but a later call with the same number gets the same buffers."""
        if number not in self._spares:
            self._spares[number] = self.new_buffers()
        return self._spares[number]

    def load(self) -> None:
        """Copy the tensors into their staging buffers, before the engine reads `view`."""
        self.adapter.copy(self._buffers, self._staged)

    def store(self) -> None:
        """Copy the staging buffers back to the tensors, after the engine has written `view`."""
        self.adapter.copy(self._staged, self._buffers)
        self.adapter.mark_changed(self.tensors)


@contextmanager
def storing() -> Iterator[list[Bucket]]:
    """Yields a list to which the block adds the buckets that it has written. All are stored at the
    end, even after an error. Storing sooner is unsafe, since two may stage the same memory."""
    written: list[Bucket] = []
    try:
        yield written
    finally:
        for bucket in written:
            bucket.store()


class Buckets:
    """Tensors in buckets. Every bucket carries a digest of all the shapes, so ranks with different
    models get an error even if their sizes agree.

    Args:
        name: The prefix of the operations' names.
        tensors: The same list on every rank.
        staged: Whether every tensor gets a staging buffer. If not, only those that need one do.
        is_coded: Whether a tensor will be encoded or decoded. It may depend only on the dtype.
            Such buckets are smaller, so that coding overlaps their transfer.
        limit: The most bytes in a bucket, if not BLUEFOG_FUSION_THRESHOLD.
        tag: Goes into the digest, so its `repr` must be the same on the peers.
    """

    def __init__(
        self,
        group: Group,
        adapter: Adapter[Tensor],
        name: str,
        tensors: Sequence[Tensor],
        *,
        staged: bool = False,
        is_coded: Callable[[Tensor], bool] = lambda _: False,
        limit: float | None = None,
        tag: object = None,
    ) -> None:
        for tensor in tensors:
            adapter.check(tensor)
        self.tensors, self._adapter = list(tensors), adapter
        self._fingerprint = adapter.fingerprint(tensors)
        # Even a rank with nothing to send must answer peers that have something.
        tensors = self.tensors or [adapter.placeholder()]
        staged = staged or not _are_disjoint(adapter, tensors)

        def dense_of(tensor: Tensor) -> Tensor:
            if staged or adapter.memory_order(tensor) is None:
                return adapter.buffer_like(tensor, group.job)
            return tensor

        dense = list(map(dense_of, tensors))
        forms = [(it.dtype, it.shape, adapter.memory_order(it)) for it in dense]
        layout = int.from_bytes(hashlib.sha256(repr((tag, forms)).encode()).digest()[:8], "little")
        most = group.settings.fusion_threshold if limit is None else limit
        partition = _partition(
            tensors,
            lambda it: (it.dtype, getattr(it, "device", None)),
            lambda it: most // 4 if is_coded(it) else most,
        )
        self._buckets = [
            Bucket(
                f"{name}.bucket{index}",
                [tensors[i] for i in positions],
                [dense[i] for i in positions],
                layout,
                adapter,
                group.job,
            )
            for index, positions in enumerate(partition)
        ]

    def hold(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these are the tensors in the buckets, and none has moved or changed its form."""
        return self._fingerprint == self._adapter.fingerprint(tensors)

    def are_surely_finite(self) -> bool:
        """A quick look, which works if the tensors are in place on the host."""
        return all(bucket.is_in_place and bucket.view.is_finite() for bucket in self)

    def in_order(self, results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Flatten one list of results for each bucket into one list, in the order of `tensors`."""
        found = {
            id(tensor): result
            for bucket, own in zip(self, results, strict=True)
            for tensor, result in zip(bucket.tensors, own, strict=True)
        }
        return [found[id(tensor)] for tensor in self.tensors]

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)
