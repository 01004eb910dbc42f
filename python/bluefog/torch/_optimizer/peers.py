"""Finds the ranks that hold other copies of a rank's parameters."""

from collections.abc import Iterable

from torch import Tensor

from bluefog._default_group import as_group, default_group
from bluefog._group import Group
from bluefog.torch._optimizer.registry import steppers
from bluefog.torch._tensors.shards import layout_of


def holders_of_shard(everyone: Group, layout: str, name: str | None = None) -> Group:
    """Collective, on all ranks. Those that hold the same part of a sharded model."""
    layouts = everyone.gather_by_rank(layout, name)
    return everyone.subgroup([rank for rank, it in layouts.items() if it == layout])


def training_group(tensors: Iterable[Tensor]) -> Group | None:
    """The group of the optimizers that train these tensors, if any does."""
    wanted = set(tensors)
    active = (it for it in steppers if it.hooks.are_attached and it.group.is_open)
    groups = {it.group for it in active if not wanted.isdisjoint(it.inner.parameters.own())}
    if len(ranks := {tuple(it.ranks) for it in groups}) > 1:
        raise ValueError(
            f"parts of the model are trained in different groups, of ranks {sorted(ranks)}; "
            "pass each part by itself"
        )
    return min(groups, key=lambda it: it.key, default=None)


def peers_for(tensors: Iterable[Tensor], group: Group | None = None) -> Group:
    """`group`, if the program has given one. Or else the ranks over which these tensors, or
    `Shard`s, have a mean. It may be collective for a sharded model that no optimizer trains."""
    if group is not None:
        return as_group(group)
    everyone = default_group()
    if everyone.subgroups and (group := training_group(tensors := list(tensors))):
        return group
    return holders_of_shard(everyone, layout) if (layout := layout_of(tensors)) else everyone
