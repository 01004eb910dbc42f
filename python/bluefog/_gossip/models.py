"""Collectives on all the tensors of a model."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, SupportsIndex, TypeAlias

from bluefog._arguments import as_index
from bluefog._gossip.gossip import Gossip
from bluefog._group import Group
from bluefog._group.objects import naming
from bluefog._tensors.adapter import adapter_for

#: A `state_dict()`, pairs of a name and a tensor, or tensors.
Parameters: TypeAlias = Mapping[str, Any] | Iterable[Any]


def named_tensors(params: Parameters) -> list[tuple[str, Any]]:
    """Pairs of name and tensor, sorted by name. Tensors without names are numbered."""
    items = params.items() if isinstance(params, Mapping) else params
    pairs = (item if isinstance(item, tuple) else (i, item) for i, item in enumerate(items))
    named = [(str(name), tensor) for name, tensor in pairs]
    # A module's extra state can be any object, and is left alone.
    named = [item for item in named if not item[0].endswith("_extra_state")]
    return sorted(named, key=lambda item: (len(item[0]), item[0]))


def agreed_parts(
    group: Group, operation: str, params: Parameters, to_average: bool
) -> list[list[Any]]:
    """Collective. Check that all ranks hold tensors of the same names and forms. Returns, for each
    of the `named_tensors`, the plain tensors that hold its values."""
    facts, parts = [], []
    with group.preparing():
        for name, tensor in named_tensors(params):
            with naming(f"tensor {name}"):
                contents = adapter_for(tensor).contents(tensor, to_average)
            facts.append(f"{name} is {contents.form}")
            parts.append(contents.parts)
    group.agree(operation, facts)
    return parts


def broadcast_parameters(group: Group, params: Parameters, root_rank: SupportsIndex) -> None:
    """Overwrite every rank's tensors with those of `root_rank`.

    Args:
        params: A `state_dict()`, `named_parameters()`, `parameters()` or the like. Tensors
            match by name if they have names, and otherwise by position. They may be tied,
            expanded, sparse, or of a subclass such as torchao's quantized weights.
        root_rank: The rank whose values all get.

    Raises:
        MismatchError: If the ranks' tensors differ in number, name, dtype or shape. None is
            changed.
    """
    with naming("broadcast_parameters"):
        with group.preparing():
            root = as_index(root_rank, group.size, "root_rank")
        parts = agreed_parts(group, "broadcast_parameters", params, to_average=False)
        # A newcomer gets the job's model from `bf.steps`.
        if not group.is_newcomer():
            Gossip(group, lambda: list(chain(*parts))).broadcast(root)


def allreduce_parameters(group: Group, params: Parameters) -> None:
    """Overwrite every rank's tensors with their mean; see `broadcast_parameters`.

    The mean of integers, such as a batch norm's count of batches, is rounded down. An element that
    is equal on all ranks keeps its bits. Quantized tensors have no mean, and must be equal.
    """
    with naming("allreduce_parameters"):
        parts = agreed_parts(group, "allreduce_parameters", params, to_average=True)
        Gossip(group, lambda: list(chain(*parts))).average_exactly()
