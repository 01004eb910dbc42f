"""The adapter for torch tensors."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from bluefog import _native
from bluefog._native import RECYCLED
from bluefog._tensors.adapter import Contents, WindowFinder, adapters, form_of
from bluefog.torch._tensors.contents import checksum, has_mean, is_wrapper, numbers_of, parts_of
from bluefog.torch._tensors.private_api import foreach_add, foreach_copy, guard_storage


@cache
def _dtype(dtype: torch.dtype) -> _native.DType:
    return _native.DType(str(dtype).removeprefix("torch."), dtype.itemsize)


def has_process_group() -> bool:
    """Whether torch may be using NCCL. Even a process group of Gloo can have subgroups that do."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def cannot_overlap(tensor: Tensor) -> bool:
    """Whether the computation would have to wait for this tensor's exchange, even if that began
    early. All later work on a GPU does, so that torch's NCCL never runs beside ours."""
    return has_process_group() and TORCH.is_on_gpu(tensor)


@cache
def _gpu(index: int) -> _native.Device:
    return _native.Device(
        index, lambda: torch.cuda.current_stream(index).cuda_stream, has_process_group
    )


def _locate(tensor: Tensor) -> tuple[int, _native.Device | None]:
    """The address of a tensor, and its GPU. Nothing else here asks whether it is on one."""
    return tensor.data_ptr(), None if tensor.is_cpu else _gpu(tensor.get_device())


def _bytes_needed(tensor: Tensor) -> int:
    """How far into its storage a tensor reaches."""
    span = tensor.numel()
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((extent - 1) * stride for extent, stride in steps)
    return span and (int(tensor.storage_offset()) + span) * tensor.element_size()


def _pinned(tensor: Tensor) -> object:
    """Something that keeps a tensor's memory where it is.

    The tensor itself does not: `.data` can be reassigned, and `resize_` moves the memory even
    under an alias. Exporting to numpy forbids resizing; a GPU has nothing of the kind.
    """
    if _locate(tensor)[1]:
        return tensor.detach()
    if type(tensor) is Tensor and tensor.dtype is torch.float32 and not tensor.is_neg():
        # Half the time of the general way.
        return tensor.detach().numpy()
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def _on_memory(memory: _native.Memory, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # Detached, since autograd would otherwise treat it as a view.
    return torch.frombuffer(np.asarray(memory), dtype=dtype).view(shape).detach()


class TorchAdapter:
    """See `Adapter`."""

    plain: _native.PlainTensors | None = _native.PlainTensors(
        Tensor, torch.empty_like, _pinned, increment_version
    )
    library: Any = torch

    def contents(self, tensor: Tensor, to_average: bool) -> Contents:
        named, parts = parts_of(tensor), []
        for part in named.values():
            self.check(part)
        facts = [form_of(tensor), *(f"{key} = {it}" for key, it in numbers_of(tensor).items())]
        if tensor.is_meta:
            facts.append("on the meta device")
        # `averaged` cannot swap the memory of sparse tensors other than COO.
        averaged = ".values" if tensor.is_sparse else ""
        for name, part in named.items():
            if name or part.shape != tensor.shape:
                facts.append(f"{name or 'expanded from'} {form_of(part)}")
            if to_average and not (name == averaged and has_mean(part)):
                facts.append(f"checksum {checksum(part):08x} (such values are not averaged)")
            else:
                parts.append(part)
        return Contents(", ".join(facts), parts)

    def flattened(self, dense: Sequence[Tensor]) -> Tensor:
        rows = [tensor.view(-1).to(dense[0].device) for tensor in dense]
        return torch.cat(rows) if rows[1:] else rows[0]

    def dense(self, tensor: Tensor, writable: bool) -> Tensor:
        self.check(tensor)
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor
        if writable and any(
            stride == 0 and extent > 1
            for stride, extent in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            raise ValueError("cannot work in place on an expanded tensor; clone() it first")
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def view(self, dense: Tensor, pin: bool) -> _native.View:
        address, device = _locate(dense)
        # A GPU goes on with its work even after Ctrl-C has ended a blocking call.
        owner = _pinned(dense) if pin or device else dense
        return _native.View(owner, address, _dtype(dense.dtype), dense.shape, device)

    def empty_like(self, dense: Tensor, job: _native.Job) -> Tensor:
        if dense.nbytes < RECYCLED or self.is_on_gpu(dense):
            return torch.empty_like(dense)
        return _on_memory(job.allocate(dense.nbytes), dense.dtype, dense.shape)

    def adopt(self, memory: _native.Memory, like: Tensor, job: _native.Job) -> Tensor:
        if 0 in memory.shape:
            return like.new_empty(memory.shape)
        if device := _locate(like)[1]:
            # Only torch's allocator knows when the program's streams have done with a result.
            result = like.new_empty(memory.shape)
            ours = _native.View(memory, memory.address, _dtype(like.dtype), memory.shape, device)
            job.run(_native.Operation.copy((ours, self.view(result, False))), None)
            return result
        result = _on_memory(memory, like.dtype, memory.shape)
        return result.clone() if result.nbytes < RECYCLED else result

    def commit(self, tensor: Tensor, dense: Tensor) -> Tensor:
        if dense is not tensor:
            with torch.inference_mode() if tensor.is_inference() else nullcontext():
                tensor.detach().copy_(dense)
            if dense.is_cuda:
                # `wait` may run on another stream than the one that allocated the copy.
                dense.record_stream(torch.cuda.current_stream(dense.device))
        elif not tensor.is_inference():
            self.mark_changed([tensor])
        return tensor

    def is_float(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() or tensor.is_complex()

    def widened(self, tensor: Tensor) -> Tensor:
        if self.is_float(tensor):
            return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)
        return tensor.cpu().to(torch.int64 if tensor.dtype.is_signed else torch.uint64, copy=True)

    def keep_in_place(self, tensors: Sequence[Tensor], find_window: WindowFinder) -> None:
        for tensor in tensors:
            guard_storage(tensor, find_window)

    def check(self, tensor: Tensor) -> None:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise TypeError(
                f"cannot send a tensor on {tensor.device}; move it to the CPU or to CUDA"
            )
        if tensor.is_quantized or tensor.is_nested:
            raise TypeError("cannot send a quantized or nested tensor")
        if is_wrapper(tensor):
            raise TypeError(
                f"cannot send a {type(tensor).__name__}, which has no memory of its own; "
                "send a plain tensor with its values"
            )
        if tensor.layout is not torch.strided:
            raise TypeError(f"cannot send a sparse tensor ({tensor.layout}); call to_dense() first")
        if _bytes_needed(tensor) > tensor.untyped_storage().nbytes():
            raise ValueError("cannot send a tensor whose storage has been freed or cut short")

    def is_on_gpu(self, tensor: Tensor) -> bool:
        return _locate(tensor)[1] is not None

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def memory_order(self, tensor: Tensor) -> list[int] | None:
        order = sorted((d for d in range(tensor.dim()) if tensor.size(d) > 1), key=tensor.stride)
        expected = 1
        for dimension in order:
            if tensor.stride(dimension) != expected:
                return None
            expected *= tensor.size(dimension)
        return order

    def fingerprint(self, tensors: Sequence[Tensor]) -> object:
        if quick := self.plain and self.plain.fingerprint(tensors):
            return quick
        return [(id(t), t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]

    def placeholder(self) -> Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")

    def buffer_like(self, tensor: Tensor, job: _native.Job) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty_like(tensor)

    def bytes_beside(self, tensor: Tensor, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=tensor.device)

    def bucket_view(self, tensors: Sequence[Tensor], layout: int) -> _native.View:
        addresses, devices = zip(*map(_locate, tensors), strict=True)
        spans = list(zip(addresses, map(Tensor.numel, tensors), strict=True))
        owners = list(map(_pinned, tensors))
        return _native.View.bucket(owners, spans, _dtype(tensors[0].dtype), layout, devices[0])

    def zero_unless_finite(self, tensor: Tensor) -> None:
        tensor.nan_to_num_(0, 0, 0)

    def mark_changed(self, tensors: Sequence[Tensor]) -> None:
        try:
            increment_version(tensors)
        except (TypeError, RuntimeError):
            # Older versions of torch take one at a time.
            for tensor in tensors:
                increment_version(tensor)

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if targets:
            with torch.no_grad():
                foreach_copy(list(targets), list(sources))

    def add(self, targets: Sequence[Tensor], terms: Sequence[Tensor], factor: float) -> None:
        foreach_add(list(targets), list(terms), alpha=factor)

    def converted(self, tensor: Tensor, like: Tensor, precise: bool) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32) if precise else like.dtype
        return tensor.to(like.device, dtype)

    def restored(self, saved: Tensor, like: Tensor) -> Tensor | None:
        if not is_lazy(like) and like.shape != saved.shape:
            return None
        return saved.detach().to(like.device, copy=True).contiguous()


TORCH = adapters[Tensor] = TorchAdapter()
