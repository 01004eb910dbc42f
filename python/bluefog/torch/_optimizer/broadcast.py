"""Copying one rank's optimizer state to all ranks."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from torch import Tensor
from torch.optim import Optimizer

from bluefog._arguments import as_index
from bluefog._group.objects import Objects
from bluefog._tensors.adapter import form_of
from bluefog.torch._optimizer.registry import local_among, stepper_of
from bluefog.torch._step.parameter_set import as_optimizer, parameters_of
from bluefog.torch._tensors.private_api import tree_map_only
from bluefog.torch._tensors.shards import with_local_state, with_sharded_state


def drop_algorithm_state(state: dict[str, Any]) -> None:
    """Drop the algorithm's state, which is valid on one rank only. Keep the schedule's position."""
    if gossip := state.get("gossip"):
        state["gossip"] = {name: gossip[name] for name in ("round", "passes")}


def replace_entries(state: dict[str, Any], numbers: Sequence[int], own: dict[int, Any]) -> None:
    """Give the parameters with these numbers their entries in `own`, or none."""
    state["state"] = {key: it for key, it in state["state"].items() if key not in numbers}
    state["state"] |= {number: own[number] for number in numbers if number in own}


def _received(ranks: Objects, value: Any, root: SupportsIndex) -> Any:
    # A pickled CUDA tensor would come back on the root's GPU.
    return ranks.broadcast_object(tree_map_only(Tensor, Tensor.cpu, value), root)


def _move_to_own_devices(groups: list[dict[str, Any]], optimizer: Optimizer) -> None:
    """Loading moves the state to the parameters, but not a hyperparameter that is a tensor."""
    for own, given in zip(optimizer.param_groups, groups, strict=False):
        for name in own.keys() & given.keys():
            if isinstance(own[name], Tensor) and isinstance(given[name], Tensor):
                given[name] = given[name].to(own[name].device)


def copy_hyperparameters(optimizer: Optimizer, ranks: Objects, root: int) -> None:
    """Collective. Only numbers and tuples, which is all that a scheduler sets."""
    kinds = (int, float, tuple, Tensor)
    own = optimizer.param_groups
    plain = [{k: v for k, v in it.items() if isinstance(v, kinds)} for it in own]
    groups = _received(ranks, plain, root)
    _move_to_own_devices(groups, optimizer)
    for group, given in zip(own, groups, strict=False):
        group.update(given)


def copy_optimizer(optimizer: Optimizer, ranks: Objects, root_rank: SupportsIndex) -> None:
    """See `broadcast_optimizer_state`."""
    with ranks.preparing():
        is_root = as_index(root_rank, ranks.size, "root_rank") == ranks.rank
        parameters = parameters_of(as_optimizer(optimizer))
        local = local_among(parameters)
        facts = [
            f"{number} is " + ("the rank's own" if p in local else form_of(p))
            for number, p in enumerate(parameters)
        ]
        own = {number: p for number, p in enumerate(parameters) if p in local}
        state = dict(with_local_state(optimizer.state_dict(), parameters)) if is_root else {}
        if is_root and own:
            replace_entries(state, list(own), {})
    drop_algorithm_state(state)
    ranks.agree("broadcast_optimizer_state", facts)
    state = _received(ranks, state, root_rank)
    if is_root:
        if stepper := stepper_of(optimizer):
            stepper.load_state_dict(state["gossip"])
        return
    _move_to_own_devices(state["param_groups"], optimizer)
    kept = {p: optimizer.state[p] for p in own.values() if p in optimizer.state}
    optimizer.load_state_dict(with_sharded_state(state, parameters))
    optimizer.state.update(kept)
