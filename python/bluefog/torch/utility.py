"""Collectives on whole models and optimizers. Every rank calls them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bluefog._api.operations import allreduce_parameters, broadcast_parameters
from bluefog._default_group import as_group, default_group
from bluefog._gossip.mean import CHUNK, float_mean
from bluefog._gossip.models import agreed_parts
from bluefog._group import Group
from bluefog._group.objects import naming
from bluefog.torch._optimizer.broadcast import copy_optimizer
from bluefog.torch._optimizer.distributed_checkpoint import holding_the_mean
from bluefog.torch._optimizer.model_mean import average_as_trained, shared_tensors
from bluefog.torch._optimizer.peers import by_peers
from bluefog.torch._optimizer.registry import stepper_of
from bluefog.torch._step.hooks import silenced
from bluefog.torch._step.parameter_set import Models, as_models, parameters_of
from bluefog.torch._tensors.contents import checksum, dequantized, has_mean, is_wrapper, parts_of
from bluefog.torch._tensors.shards import (
    Shard,
    is_sharded,
    reshard,
    shard_of,
    sum_over_shards,
)

__all__ = [
    "allreduce_parameters",
    "averaged",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "consensus_distance",
]


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: SupportsIndex, *, group: Group | None = None
) -> None:
    """Give every rank the state and hyperparameters of `root_rank`'s optimizer, wrapped or not.

    The state of a wrapper's algorithm is each rank's own, and starts afresh on all. A parameter
    that is each rank's own keeps its state. For `group`, see `averaged`.
    """
    held = parameters_of(optimizer) if isinstance(optimizer, Optimizer) else ()
    if group is None and (stepper := stepper_of(optimizer)):
        group = stepper.group
    shards = {str(number): shard_of(p) for number, p in enumerate(held) if is_sharded(p)}
    [(group, _)] = by_peers([], shards, group)
    if not group.is_newcomer():
        copy_optimizer(optimizer, group, root_rank)


def _shared_by_peers(
    model: Models, group: Group | None, with_buffers: bool
) -> tuple[list[nn.Module], list[tuple[Group, dict[str, Tensor]]]]:
    with as_group(group).preparing():
        models = as_models(model)
        tensors = shared_tensors(models, with_buffers)
    return models, by_peers(models, tensors, group)


def _swap(shard: Shard, values: Tensor) -> None:
    shard.follow()
    earlier = shard.data.clone()
    shard.data.copy_(values)
    values.copy_(earlier)


def _copy_shards(_: nn.Module, state: dict[str, Any], *__: object) -> None:
    state.update({name: it.clone() for name, it in state.items() if is_sharded(it)})


@contextmanager
def _holding(models: list[nn.Module], values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """In the block the tensors have these values, and a `state_dict()` taken there keeps them."""
    with ExitStack() as undo:
        # FSDP reads the memory that it has allocated, so a shard is overwritten and restored.
        if any(isinstance(it, Shard) for it in values):
            undo.callback(reshard, models)
            for model in models:
                undo.callback(model.register_state_dict_post_hook(_copy_shards).remove)
        for tensor, value in values.items():
            if isinstance(tensor, Shard):
                _swap(tensor, value)
                undo.callback(_swap, tensor, value)
            else:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value
        yield


@contextmanager
def averaged(model: Models, *, group: Group | None = None) -> Iterator[None]:
    """Inside the block the model is the mean of all ranks', buffers included, to evaluate or save.

    Then each rank has its own again, bit for bit. A `state_dict()` taken inside keeps the mean.
    Elements that are equal on all ranks stay as they are, and so do tensors that are each rank's
    own. Under push-sum the ranks count by their weights. Under a robust algorithm the `attackers`
    largest and smallest values of each element are left out.

    Args:
        model: A module, or a list of them. It may be sharded.
        group: The ranks to average over. By default the group in which it was last trained, or
            else all that hold the same shard of it.

    Raises:
        MismatchError: If the ranks' tensors differ in form, or quantized ones in their values.
    """
    means: dict[Tensor, Tensor] = {}
    with naming("averaged"), torch.inference_mode(False), torch.no_grad():
        models, split = _shared_by_peers(model, group, with_buffers=True)
        for peers, tensors in split:
            with peers.preparing():
                # Quantized weights are equal, or refused, so they need no copy.
                is_copied = (t for t in tensors.values() if has_mean(t) or t.is_sparse)
                means |= {tensor: tensor.data.clone() for tensor in is_copied}
            named = {name: means.get(tensor, tensor) for name, tensor in tensors.items()}
            parts = agreed_parts(peers, "averaged", named, to_average=True)
            average_as_trained(
                peers, dict(zip(tensors.values(), parts, strict=True)), list(tensors)
            )
    with _holding(models, means), holding_the_mean(models), silenced():
        yield


def _squared_distance(group: Group, tensor: Tensor) -> Iterator[float]:
    """From the mean, for one chunk after another."""
    for own in tensor.reshape(-1).split(CHUNK):
        own = own if own.is_floating_point() or own.is_complex() else own.double()
        mean = float_mean(group, own)
        wide = own.to(mean.dtype)
        # Equal infinities are at no distance.
        yield float(torch.where(wide == mean, 0, wide - mean).abs().square().sum())


def _mean_squared_distance(group: Group, tensors: dict[str, Tensor]) -> float:
    agreed_parts(group, "consensus_distance", tensors, to_average=False)
    squares = []
    for name, tensor in tensors.items():
        if is_wrapper(tensor):
            digests = group.allgather_object(list(map(checksum, parts_of(tensor).values())))
            if digests.count(digests[0]) == len(digests):
                continue
        with naming(f"tensor {name}"):
            has_values = tensor.numel() and not tensor.is_meta
            chunks = _squared_distance(group, dequantized(tensor)) if has_values else ()
            squares.append((tensor, sum(chunks)))
    total = torch.tensor(sum_over_shards(squares), dtype=torch.float64, device="cpu")
    return float(group.allreduce_(total))


def consensus_distance(model: Models, *, group: Group | None = None) -> float:
    """The root mean square, over ranks, of the Euclidean distance from the mean parameters.

    Parameters that are each rank's own do not count. For `group`, see `averaged`.
    """
    with naming("consensus_distance"), torch.no_grad():
        _, split = _shared_by_peers(model, group, with_buffers=False)
        distance = math.sqrt(sum(_mean_squared_distance(*it) for it in split))
    default_group().note_consensus_distance(distance)
    return distance
