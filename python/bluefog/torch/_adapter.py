"""torch tensors as operands."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from bluefog import _native
from bluefog._adapter import RECYCLED, register
from bluefog.torch._sharing import guard_windows


@cache
def native_dtype(dtype: torch.dtype) -> _native.DType:
    return _native.DType(str(dtype).removeprefix("torch."), dtype.itemsize)


def _bytes_needed(tensor: Tensor) -> int:
    """How far into its storage a tensor reaches."""
    span = tensor.numel()
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((extent - 1) * stride for extent, stride in steps)
    return span and (int(tensor.storage_offset()) + span) * tensor.element_size()


def check(tensor: Tensor) -> None:
    """Refuse a tensor whose elements are not plain values in host memory."""
    if not tensor.is_cpu:
        raise TypeError(f"cannot send a tensor on {tensor.device}; only CPU tensors are supported")
    if tensor.is_quantized or tensor.is_nested:
        raise TypeError("cannot send a quantized or nested tensor")
    if tensor.layout is not torch.strided:
        raise TypeError(f"cannot send a sparse tensor ({tensor.layout}); call to_dense() first")
    if _bytes_needed(tensor) > tensor.untyped_storage().nbytes():
        raise ValueError("cannot send a tensor whose storage has been freed or cut short")


def pinned(tensor: Tensor) -> object:
    """Something that keeps a tensor's memory where it is.

    The tensor itself does not: `.data` can be reassigned, and `resize_` moves the memory even
    under an alias. Exporting to numpy forbids resizing.
    """
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def _on_memory(memory: _native.Memory, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # Detached, since autograd would otherwise treat it as a view.
    return torch.frombuffer(np.asarray(memory), dtype=dtype).view(shape).detach()


class TorchAdapter:
    """See `Adapter`."""

    plain_operands = _native.PlainTensors(Tensor, torch.empty_like).operands

    def dense(self, tensor: Tensor, writable: bool) -> Tensor:
        check(tensor)
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor
        if writable and any(
            stride == 0 and extent > 1
            for stride, extent in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            raise ValueError("cannot work in place on an expanded tensor; clone() it first")
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def view(self, dense: Tensor, pin: bool) -> _native.View:
        owner = pinned(dense) if pin else dense
        return _native.View(owner, dense.data_ptr(), native_dtype(dense.dtype), dense.shape)

    def empty_like(self, dense: Tensor, job: _native.Job) -> Tensor:
        if dense.nbytes < RECYCLED:
            return torch.empty_like(dense)
        return _on_memory(job.allocate(dense.nbytes), dense.dtype, dense.shape)

    def adopt(self, memory: _native.Memory, like: Tensor) -> Tensor:
        if 0 in memory.shape:
            return like.new_empty(memory.shape)
        result = _on_memory(memory, like.dtype, memory.shape)
        return result.clone() if result.nbytes < RECYCLED else result

    def commit(self, tensor: Tensor, dense: Tensor) -> Tensor:
        if dense is not tensor:
            tensor.detach().copy_(dense)
        elif not tensor.is_inference():
            # So that autograd notices if it had saved the old values.
            torch.autograd.graph.increment_version(tensor)
        return tensor

    def is_float(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() or tensor.is_complex()

    def widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch.int64 if tensor.dtype.is_signed else torch.uint64, copy=True)


register(Tensor, TorchAdapter())
guard_windows()
