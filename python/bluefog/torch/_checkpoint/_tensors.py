"""Encodes a tensor as a JSON description plus elements of a dtype that safetensors supports."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bluefog.torch._tensors.contents import as_bytes, as_plain, is_wrapper
from bluefog.torch._tensors.private_api import sparse_indices, sparse_values

#: What `json` can write.
Node: TypeAlias = Any
#: Stores a tensor under about that name, and gives a reference to it.
Store: TypeAlias = Callable[[Tensor, str], Node]
#: Returns the tensor for a reference that `Store` gave.
Fetch: TypeAlias = Callable[[Node], Tensor]

_DTYPES = {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}
#: Those that every version of safetensors has. The others are stored as their bytes.
_NATIVE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NATIVE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def dtype_named(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise ValueError(f"this version of torch has no {name}")
    return _DTYPES[name]


def from_bytes(data: bytes | bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def objection_to(tensor: Tensor, is_exact: bool) -> str | None:
    """None if the tensor can be saved (with `is_exact`, keeping its class), or else its kind."""
    is_subclass = type(tensor) not in (Tensor, nn.Parameter)
    if is_subclass and (is_exact or is_lazy(tensor) or is_wrapper(tensor)):
        return type(tensor).__name__
    if tensor.is_quantized or tensor.is_nested:
        return "quantized Tensor" if tensor.is_quantized else "nested Tensor"
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        return f"Tensor with layout {tensor.layout}"
    return None


def encode_tensor(tensor: Tensor, path: str, store: Store) -> Node:
    tensor = as_plain(tensor).resolve_conj().resolve_neg()
    node = {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "device": tensor.device.type}
    if tensor.is_sparse:
        return node | {
            "indices": encode_tensor(sparse_indices(tensor), f"{path}.indices", store),
            "values": encode_tensor(sparse_values(tensor), f"{path}.values", store),
            "coalesced": tensor.is_coalesced(),
        }
    # Fused optimizers need their state laid out as its parameter is.
    if not tensor.is_contiguous():
        strides = tensor.stride()
        node["order"] = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    if tensor.numel() and not tensor.is_meta:
        node["data"] = store(tensor if tensor.dtype in _NATIVE else as_bytes(tensor), path)
    return node


def decode_tensor(node: Node, fetch: Fetch, gpu: torch.device | None) -> Tensor:
    dtype, shape = dtype_named(node["dtype"]), torch.Size(node["shape"])
    if node["device"] == "meta":
        return torch.empty(shape, dtype=dtype, device="meta")
    device = gpu if gpu and node["device"] == gpu.type else torch.device("cpu")
    if "indices" in node:
        indices, values = (decode_tensor(node[name], fetch, gpu) for name in ("indices", "values"))
        checks = {"is_coalesced": node["coalesced"], "check_invariants": True}
        return torch.sparse_coo_tensor(indices, values, shape, device=device, **checks)
    if not shape.numel():
        return torch.empty(shape, dtype=dtype, device=device)
    tensor = as_bytes(fetch(node["data"])).view(dtype).view(shape)
    if "order" in node:
        return torch.empty_permuted(shape, node["order"], dtype=dtype, device=device).copy_(tensor)
    return tensor.to(device)
