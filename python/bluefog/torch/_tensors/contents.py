"""Finds the plain tensors that hold the values of a model's sparse, expanded or subclass tensors.

A *wrapper* is a subclass with no memory of its own, such as a quantized weight of torchao. Its
values are in inner tensors.
"""

import zlib

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bluefog.torch._tensors.private_api import (
    ignoring_subclasses,
    keystr,
    sparse_indices,
    sparse_values,
    tree_flatten_with_path,
)

#: The other floats, of 8 bits or fewer, are quantized values that go with a scale.
FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
FLOATS |= {torch.complex64, torch.complex128}
_INTEGERS = {torch.bool, torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGERS |= {torch.uint8, torch.uint16, torch.uint32, torch.uint64}


def is_wrapper(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    try:
        return not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


def has_mean(tensor: Tensor) -> bool:
    """Whether the mean of its elements, as they are stored, is the mean of its values."""
    is_number = tensor.dtype in FLOATS or tensor.dtype in _INTEGERS
    return is_number and tensor.layout is torch.strided and not is_wrapper(tensor)


def as_plain(tensor: Tensor) -> Tensor:
    """The memory of a tensor that is no wrapper, outside autograd and without its subclass."""
    with ignoring_subclasses():
        return tensor.detach()


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order."""
    # `contiguous` leaves any stride to a single element, but `view` wants 1.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.cpu()).numpy().data)


def _unwrapped(wrapper: Tensor) -> tuple[dict[str, Tensor], object]:
    """The inner tensors by name, and the other attributes."""
    kind = type(wrapper)
    if kind.__module__.startswith("torch.distributed"):
        raise TypeError(
            f"a {kind.__name__} is spread over the ranks of torch.distributed; GossipOptimizer "
            "and bf.averaged take a sharded model, and the first broadcasts it"
        )
    if hasattr(wrapper, "__tensor_flatten__"):
        names, attributes = wrapper.__tensor_flatten__()
        inner = {name: getattr(wrapper, name) for name in names}
    else:
        attributes = {name: it for name, it in vars(wrapper).items() if name != "_is_param"}
        inner = attributes
    if tensors := {name: it for name, it in inner.items() if isinstance(it, Tensor)}:
        return tensors, attributes
    raise TypeError(f"cannot find the values of a {kind.__name__}; it needs __tensor_flatten__")


def _sparse_parts(tensor: Tensor) -> dict[str, Tensor]:
    if tensor.is_sparse:
        return {".indices": sparse_indices(tensor), ".values": sparse_values(tensor)}
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    names = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
    return {f".{name}": getattr(tensor, name)() for name in (*names, "values")}


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    """Plain tensors that share the memory of `tensor`, keyed by a suffix such as ".values"."""
    if is_lazy(tensor):
        raise ValueError("a lazy module has no values until its first forward pass")
    if is_wrapper(tensor):
        return {
            f".{name}{suffix}": part
            for name, inner in _unwrapped(tensor)[0].items()
            for suffix, part in parts_of(inner).items()
        }
    tensor = as_plain(tensor)
    if tensor.is_meta:
        return {}
    if tensor.is_nested or tensor.is_mkldnn:
        return {"": tensor}
    if tensor.layout is not torch.strided:
        return _sparse_parts(tensor)
    for dimension, stride in enumerate(tensor.stride()):
        # An expanded tensor repeats its elements.
        if stride == 0 and tensor.size(dimension) > 1:
            tensor = tensor.narrow(dimension, 0, 1)
    return {"": tensor}


def numbers_of(tensor: Tensor) -> dict[str, int | float]:
    """What else decides the values: a wrapper's attributes that are numbers, such as a scale."""
    if not is_wrapper(tensor):
        return {"coalesced": tensor.is_coalesced()} if tensor.is_sparse else {}
    tensors, attributes = _unwrapped(tensor)
    leaves = tree_flatten_with_path(attributes)[0]
    numbers = {keystr(path): it for path, it in leaves if type(it) in (bool, int, float)}
    for name, inner in tensors.items():
        numbers |= {f".{name}{key}": it for key, it in numbers_of(inner).items()}
    return numbers


def dequantized(tensor: Tensor) -> Tensor:
    """The values, as a plain dense tensor."""
    kind = type(tensor)
    if not is_wrapper(tensor):
        return as_plain(tensor).to_dense()
    if kind.dequantize is Tensor.dequantize:
        raise TypeError(f"the ranks' values differ, and a {kind.__name__} has no dequantize()")
    return dequantized(tensor.dequantize())
