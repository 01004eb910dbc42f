"""Collectives on all the tensors of a model."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from bluefog._adapter import adapter_for
from bluefog._api.collectives import allgather, allreduce_, broadcast_
from bluefog._api.objects import allgather_object, preparing
from bluefog._neighbourhood import as_index
from bluefog._session import current
from bluefog.errors import MismatchError

__all__ = ["allreduce_parameters", "broadcast_parameters"]

#: A `state_dict()`, pairs of a name and a tensor, or tensors.
Parameters: TypeAlias = Mapping[str, Any] | Iterable[Any]


def agreed_tensors(operation: str, params: Parameters) -> list[Any]:
    """The tensors of `params`, once all ranks are known to hold the same dtypes and shapes."""
    with preparing():
        if isinstance(params, Mapping):
            params = sorted(params.items(), key=lambda item: str(item[0]))
        named = [
            item if isinstance(item, tuple) else (index, item) for index, item in enumerate(params)
        ]
        # A module's extra state can be any object, and is left alone.
        named = [item for item in named if not str(item[0]).endswith("_extra_state")]
        for _, tensor in named:
            adapter_for(tensor).dense(tensor, False)
    forms = [(str(name), f"{tensor.dtype} of shape {list(tensor.shape)}") for name, tensor in named]
    digest = hashlib.sha256(repr((operation, [form for _, form in forms])).encode()).digest()
    digests = allgather(np.frombuffer(digest, np.int64)[:1])
    if odd := int(np.argmax(digests != digests[0])):
        tables = allgather_object([("the call", operation), *forms])
        pairs = zip_longest(tables[0], tables[odd], fillvalue=("its next entry", "missing"))
        ours, theirs = next(pair for pair in pairs if pair[0][1] != pair[1][1])
        raise MismatchError(
            f"{operation} on rank {current().rank}: on rank 0 {ours[0]} is {ours[1]}, "
            f"but on rank {odd} {theirs[0]} is {theirs[1]}"
        )
    return [tensor for _, tensor in named]


def average_(tensor: Any) -> None:
    """Overwrite a tensor with its mean over all ranks, rounded down if it holds integers."""
    adapter = adapter_for(tensor)
    if adapter.is_float(tensor):
        allreduce_(tensor)
    else:
        total = allreduce_(adapter.as_int64(tensor), average=False)
        adapter.commit(tensor, total // current().size)


def broadcast_parameters(params: Parameters, root_rank: SupportsIndex) -> None:
    """Overwrite every rank's tensors with those of `root_rank`.

    Args:
        params: A `state_dict()`, `named_parameters()`, `parameters()` or the like.
        root_rank: The rank whose values all get.

    Raises:
        MismatchError: If the ranks' tensors differ in number, dtype or shape. None is changed.
    """
    with preparing():
        root = as_index(root_rank, current().size, "root_rank")
    for tensor in agreed_tensors("broadcast_parameters", params):
        broadcast_(tensor, root)


def allreduce_parameters(params: Parameters) -> None:
    """Overwrite every rank's tensors with their mean; see `broadcast_parameters`.

    The mean of integers, such as a batch norm's count of batches, is rounded down.
    """
    for tensor in agreed_tensors("allreduce_parameters", params):
        average_(tensor)
