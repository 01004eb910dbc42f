"""Finds a tensor's *peers*: the ranks that hold other copies of it, over which it has a mean.

They are the group that the program gave its optimizer. Without one they are all ranks, or for a
shard all that hold the same shard.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bluefog._default_group import as_group, default_group
from bluefog._group import Group
from bluefog.torch._step.parameter_set import ParameterSet, attributes_of
from bluefog.torch._tensors.shards import describe_shards, place_of

#: The attribute of a module that holds its `_Groups`.
_GROUPS = "_bluefog_groups"
#: The same for parameters that are in no model.
_of_loose = WeakIdKeyDictionary()


class _Groups(dict[str, Group]):
    """For some of a module's tensors, by name, the group that trains them. It outlives the
    optimizer, and passes to a copy of the model such as a moving average, but not to a file."""

    def __deepcopy__(self, _: object) -> "_Groups":
        return _Groups(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def note_group(parameters: ParameterSet, group: Group | None) -> None:
    """`group` trains these from now on. None stands for the default."""
    loose = set(parameters.shared())
    trained = set(loose)
    for module, name, tensor in attributes_of(parameters.models):
        loose.discard(tensor)
        if tensor in trained and (group or _GROUPS in vars(module)):
            groups = vars(module)[_GROUPS] = _Groups(vars(module).get(_GROUPS, {}))
            groups.pop(name, None)
            if group:
                groups[name] = group
    _of_loose.update(dict.fromkeys(loose, group))


def chosen_groups(models: Sequence[nn.Module], tensors: Iterable[Tensor]) -> dict[Tensor, Group]:
    """For those of the tensors that are trained in a group of the program's, that group."""
    if not (subgroups := default_group().subgroups):
        return {}
    known = {
        it: vars(owner).get(_GROUPS, {}).get(name) for owner, name, it in attributes_of(models)
    }
    groups = {it: known[it] if it in known else _of_loose.get(it) for it in tensors}
    return {tensor: group for tensor, group in groups.items() if group and group in subgroups}


def holders_of_shards(tensors: Iterable[Tensor], name: str | None = None) -> Group:
    """Collective, on all ranks. Those that hold the same part of a sharded model."""
    everyone, own = default_group(), describe_shards(map(place_of, tensors))
    held = everyone.gather_by_rank(own, name)
    return everyone.subgroup([rank for rank, it in held.items() if it == own])


def by_peers(
    models: Sequence[nn.Module], tensors: dict[str, Tensor], group: Group | None = None
) -> list[tuple[Group, dict[str, Tensor]]]:
    """The tensors of the models, split by their peers, in an order that all ranks share. `group`
    overrides the peers. This is collective if any tensor is a `Shard`."""
    if group is not None or not tensors:
        return [(_holding_alike(as_group(group), tensors), tensors)]
    groups = chosen_groups(models, tensors.values())
    if shards := [it for it in tensors.values() if place_of(it) and it not in groups]:
        groups |= dict.fromkeys(shards, holders_of_shards(shards))
    split: dict[Group, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        split.setdefault(groups.get(tensor) or default_group(), {})[name] = tensor
    return sorted(split.items(), key=lambda it: it[0].key)


def _holding_alike(group: Group, tensors: dict[str, Tensor]) -> Group:
    if any(places := list(map(place_of, tensors.values()))):
        group.agree("a mean of shards", [f"the rank holds {describe_shards(places)}"])
    return group
