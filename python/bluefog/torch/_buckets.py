"""A model's tensors, grouped so that each group travels as one operation without being packed."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from bluefog import _native
from bluefog._session import current
from bluefog.torch._adapter import bucket_view, check


def _memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from fastest to slowest, or None if the elements have gaps or overlap."""
    order = sorted((d for d in range(tensor.dim()) if tensor.size(d) > 1), key=tensor.stride)
    expected = 1
    for dimension in order:
        if tensor.stride(dimension) != expected:
            return None
        expected *= tensor.size(dimension)
    return order


def _are_disjoint(tensors: Sequence[Tensor]) -> bool:
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor.numel())
    return all(start + length <= after for (start, length), (after, _) in pairwise(spans))


def _place(tensor: Tensor) -> object:
    return id(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _groups(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """Positions of tensors of one dtype and device, up to `limit` bytes unless one is larger."""
    filling: dict[object, tuple[list[int], int]] = {}
    for position, tensor in enumerate(tensors):
        kind = tensor.dtype, tensor.device
        group, size = filling.get(kind, ([], 0))
        if group and size + tensor.nbytes > limit:
            yield group
            group, size = [], 0
        group.append(position)
        filling[kind] = group, size + tensor.nbytes
    yield from (group for group, _ in filling.values())


class Bucket:
    """Tensors of one dtype and device. The engine works on `dense`: they, or their stand-ins."""

    def __init__(self, name: str, tensors: list[Tensor], dense: list[Tensor], layout: int) -> None:
        self.name, self.tensors, self.dense, self._layout = name, tensors, dense, layout
        self.view = bucket_view(dense, layout)
        self._staged = [(t, d) for t, d in zip(tensors, dense, strict=True) if t is not d]

    @cached_property
    def spare(self) -> tuple[list[Tensor], _native.View]:
        """Room for a result that must not overwrite the tensors yet."""
        with torch.inference_mode(False):
            tensors = [torch.empty_like(tensor) for tensor in self.dense]
        return tensors, bucket_view(tensors, self._layout)

    def load(self) -> None:
        """Bring `view` up to date."""
        for tensor, dense in self._staged:
            dense.copy_(tensor.detach())

    def store(self) -> None:
        """Bring the tensors up to date, after `view` has been written."""
        for tensor, dense in self._staged:
            tensor.detach().copy_(dense)
        # So that autograd notices if it had saved the old values.
        for tensor in self.tensors:
            torch.autograd.graph.increment_version(tensor)


class Buckets:
    """Tensors in buckets. Every bucket carries a digest of all the shapes, so ranks with different
    models get an error even if their sizes agree.

    Args:
        name: Begins the names of the operations.
        tensors: The same list on every rank.
        staged: Whether every tensor gets a stand-in. If not, only those that need one do.
    """

    def __init__(self, name: str, tensors: Sequence[Tensor], staged: bool = False) -> None:
        for tensor in tensors:
            check(tensor)
        self.tensors = list(tensors)
        self._places = list(map(_place, tensors))
        # Even a rank with nothing to send must answer peers that have something.
        tensors = self.tensors or [torch.empty(0, dtype=torch.float32, device="cpu")]
        staged = staged or not _are_disjoint(tensors)
        with torch.inference_mode(False):
            dense = [
                torch.empty_like(tensor) if staged or _memory_order(tensor) is None else tensor
                for tensor in tensors
            ]
        forms = [(tensor.dtype, tensor.shape, _memory_order(tensor)) for tensor in dense]
        layout = int.from_bytes(hashlib.sha256(repr(forms).encode()).digest()[:8], "little")
        groups = _groups(tensors, current().settings.fusion_threshold)
        self._buckets = [
            Bucket(
                f"{name}.bucket{index}",
                [tensors[i] for i in group],
                [dense[i] for i in group],
                layout,
            )
            for index, group in enumerate(groups)
        ]

    def hold(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these are the tensors in the buckets, and none has moved or changed its form."""
        return self._places == list(map(_place, tensors))

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)
