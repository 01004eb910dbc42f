"""Collectives on whole models and optimizers. Every rank calls them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.optim import Optimizer

from bluefog._api.operations import allreduce_parameters, broadcast_parameters
from bluefog._default_group import default_group
from bluefog._gossip.mean import CHUNK, float_mean
from bluefog._gossip.models import agreed_parts
from bluefog._group import Group
from bluefog._group.objects import naming
from bluefog.torch._optimizer.broadcast import copy_optimizer
from bluefog.torch._optimizer.model_mean import average_as_trained, shared_tensors
from bluefog.torch._step.hooks import silenced
from bluefog.torch._step.parameter_set import Models
from bluefog.torch._tensors.contents import checksum, dequantized, has_mean, is_wrapper, parts_of

__all__ = [
    "allreduce_parameters",
    "averaged",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "consensus_distance",
]


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: SupportsIndex) -> None:
    """Give every rank the state and hyperparameters of `root_rank`'s optimizer, wrapped or not.

    The state of a wrapper's algorithm is each rank's own, and starts afresh on all. A parameter
    that is each rank's own keeps its state.
    """
    if not (group := default_group()).is_newcomer():
        copy_optimizer(optimizer, group, root_rank)


@contextmanager
def averaged(model: Models) -> Iterator[None]:
    """Inside the block the model is the mean of all ranks', buffers included, to evaluate or save.

    Then each rank has its own again, bit for bit. A `state_dict()` taken inside keeps the mean.
    Elements that are equal on all ranks stay as they are, and so do tensors that are each rank's
    own. Under push-sum the ranks count by their weights. Under a robust algorithm the `attackers`
    largest and smallest values of each element are left out.

    Raises:
        MismatchError: If the ranks' tensors differ in form, or quantized ones in their values.
    """
    group = default_group()
    with naming("averaged"), torch.inference_mode(False), torch.no_grad():
        with group.preparing():
            tensors = shared_tensors(model, with_buffers=True)
            # Quantized weights are equal, or refused, so they need no copy.
            is_copied = (t for t in tensors.values() if has_mean(t) or t.is_sparse)
            own = {tensor: tensor.data for tensor in is_copied}
            means = {tensor: data.clone() for tensor, data in own.items()}
        named = {name: means.get(tensor, tensor) for name, tensor in tensors.items()}
        parts = agreed_parts(group, "averaged", named, to_average=True)
        average_as_trained(group, dict(zip(tensors.values(), parts, strict=True)), list(tensors))
    try:
        for tensor, mean in means.items():
            tensor.data = mean
        with silenced():
            yield
    finally:
        for tensor, data in own.items():
            tensor.data = data


def _squared_distance(group: Group, tensor: Tensor) -> Iterator[float]:
    """From the mean, for one chunk after another."""
    for own in tensor.reshape(-1).split(CHUNK):
        own = own if own.is_floating_point() or own.is_complex() else own.double()
        mean = float_mean(group, own)
        wide = own.to(mean.dtype)
        # Equal infinities are at no distance.
        yield float(torch.where(wide == mean, 0, wide - mean).abs().square().sum())


def consensus_distance(model: Models) -> float:
    """The root mean square, over ranks, of the Euclidean distance from the mean parameters.

    Parameters that are each rank's own do not count.
    """
    group, total = default_group(), torch.zeros((), dtype=torch.float64, device="cpu")
    with naming("consensus_distance"), torch.no_grad():
        with group.preparing():
            tensors = shared_tensors(model, with_buffers=False)
        agreed_parts(group, "consensus_distance", tensors, to_average=False)
        for name, tensor in tensors.items():
            if is_wrapper(tensor):
                digests = group.allgather_object(list(map(checksum, parts_of(tensor).values())))
                if digests.count(digests[0]) == len(digests):
                    continue
            if tensor.numel() and not tensor.is_meta:
                with naming(f"tensor {name}"):
                    total += sum(_squared_distance(group, dequantized(tensor)))
        distance = math.sqrt(group.allreduce_(total))
    group.note_consensus_distance(distance)
    return distance
