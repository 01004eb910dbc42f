"""The adapter for numpy arrays."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bluefog import _native
from bluefog._native import RECYCLED
from bluefog._tensors.adapter import Contents, WindowFinder, adapters, form_of

Array: TypeAlias = NDArray[Any]


@cache
def _dtype(dtype: np.dtype[Any]) -> _native.DType:
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(
            f"cannot send an array of dtype {dtype}; use broadcast_object or allgather_object"
        )
    return _native.DType(str(dtype), dtype.itemsize)


class NumpyAdapter:
    """See `Adapter`."""

    plain: _native.PlainTensors | None = None
    library: Any = np

    def contents(self, tensor: Array, to_average: bool) -> Contents:
        self.dense(tensor, True)
        if to_average and tensor.dtype.char in "gGmMSU":
            raise TypeError(f"cannot average an array of dtype {tensor.dtype}")
        return Contents(form_of(tensor), [tensor])

    def flattened(self, dense: Sequence[Array]) -> Array:
        return np.concatenate(dense, axis=None) if dense[1:] else dense[0].reshape(-1)

    def dense(self, tensor: Array, writable: bool) -> Array:
        if type(tensor) is not np.ndarray and hasattr(tensor, "mask"):
            raise TypeError("a masked array would lose its mask; pass its filled() instead")
        flags, dtype = tensor.flags, tensor.dtype
        if writable and not flags.writeable:
            raise ValueError("cannot work in place on a read-only array")
        if type(tensor) is np.ndarray and flags.c_contiguous and dtype.isnative:
            return tensor
        return np.asarray(tensor, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")

    def view(self, dense: Array, pin: bool) -> _native.View:
        # numpy refuses to resize an array that something else refers to.
        return _native.View(dense, dense.ctypes.data, _dtype(dense.dtype), dense.shape)

    def empty_like(self, dense: Array, job: _native.Job) -> Array:
        if dense.nbytes < RECYCLED:
            return np.empty(dense.shape, dense.dtype)
        return np.ndarray(dense.shape, dense.dtype, np.asarray(job.allocate(dense.nbytes)).data)

    def adopt(self, memory: _native.Memory, like: Array, job: _native.Job) -> Array:
        return np.ndarray(memory.shape, like.dtype, np.asarray(memory).data)

    def commit(self, tensor: Array, dense: Array) -> Array:
        if dense is not tensor:
            tensor[...] = dense
        return tensor

    def is_float(self, tensor: Array) -> bool:
        return tensor.dtype.kind not in "biu"

    def widened(self, tensor: Array) -> Array:
        if self.is_float(tensor):
            return tensor.astype(np.complex128 if tensor.dtype.kind == "c" else np.float64)
        return np.array(tensor, np.uint64 if tensor.dtype.kind == "u" else np.int64)

    def keep_in_place(self, tensors: Sequence[Array], find_window: WindowFinder) -> None:
        """A view does that already, unless the array is on another library's tensor."""
        for owner in tensors:
            while isinstance(owner, np.ndarray) and owner.base is not None:
                owner = owner.base
            if (adapter := adapters.get(type(owner), self)) is not self:
                adapter.keep_in_place([owner], find_window)

    def check(self, tensor: Array) -> None:
        _dtype(tensor.dtype)

    def address(self, tensor: Array) -> int:
        return tensor.ctypes.data

    def is_on_gpu(self, tensor: Array) -> bool:
        return False

    def memory_order(self, tensor: Array) -> list[int] | None:
        is_dense = tensor.flags.c_contiguous and tensor.dtype.isnative
        return list(range(tensor.ndim))[::-1] if is_dense else None

    def fingerprint(self, tensors: Sequence[Array]) -> list[object]:
        return [(id(t), t.dtype, t.shape, t.strides) for t in tensors]

    def placeholder(self) -> Array:
        return np.empty(0, np.float32)

    def buffer_like(self, tensor: Array, job: _native.Job) -> Array:
        return self.empty_like(self.dense(tensor, False), job)

    def bytes_beside(self, tensor: Array, length: int) -> Array:
        return np.empty(length, np.uint8)

    def bucket_view(self, tensors: Sequence[Array], layout: int) -> _native.View:
        spans = [(array.ctypes.data, array.size) for array in tensors]
        return _native.View.bucket(tensors, spans, _dtype(tensors[0].dtype), layout, None)

    def copy(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def add(self, targets: Sequence[Array], terms: Sequence[Array], factor: float) -> None:
        for target, term in zip(targets, terms, strict=True):
            target += factor * term

    def zero_unless_finite(self, tensor: Array) -> None:
        tensor[~np.isfinite(tensor)] = 0

    def mark_changed(self, tensors: Sequence[Array]) -> None:
        """numpy does not track writes."""

    def converted(self, tensor: Array, like: Array, precise: bool) -> Array:
        return np.asarray(tensor, np.promote_types(like.dtype, "f4") if precise else like.dtype)

    def restored(self, saved: Array, like: Array) -> Array | None:
        return saved.copy() if saved.shape == like.shape else None


NUMPY = adapters[np.ndarray] = adapters[np.generic] = NumpyAdapter()
