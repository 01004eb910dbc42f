"""Finds the tensors that differ between the ranks, so that only those travel or are saved.

That spares the frozen base of a LoRA model. Being frozen is not enough, since a program may update
such tensors by hand, as for a moving average of the weights.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

import bluefog.torch as bf
from bluefog._trainers.private_api import ignore_as_ddp_does, ignored_by_ddp

Tensors: TypeAlias = dict[str, Tensor]

#: How many elements a fingerprint widens to 64 bits at a time.
_CHUNK = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16}
#: Odd, so that a product with it loses no bits. This is the multiplier of Knuth's MMIX generator.
_MULTIPLIER = 6364136223846793005


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensors_of(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = (), caches: bool = False
) -> Tensors:
    """Each once, under a name without dots. With `caches`, also buffers that are not saved."""
    names: dict[Tensor, str] = {}
    for index, model in enumerate(models):
        saved = set(map(id, nn.Module.state_dict(model, keep_vars=True).values()))
        buffers = (it for it in model.named_buffers() if caches or id(it[1]) in saved)
        for name, tensor in chain(model.named_parameters(), buffers):
            if is_lazy(tensor):
                raise ValueError(f"{name} has no values yet; run a batch through the model first")
            # A checkpoint is the same with and without `torch.compile`.
            names.setdefault(tensor, f"{index}.{name}".replace("_orig_mod.", ""))
    for index, tensor in enumerate(chain.from_iterable(map(parameters_of, optimizers))):
        names.setdefault(tensor, f"optimized.{index}")
    return {name.replace(".", "/"): tensor for tensor, name in names.items()}


def _ignored(models: Iterable[nn.Module]) -> set[int]:
    return set().union(*map(ignored_by_ddp, models))


def shared(tensors: Tensors, models: Iterable[nn.Module]) -> Tensors:
    """Without those on DDP's ignore list, which are each rank's own."""
    ignored = _ignored(models)
    return {name: it for name, it in tensors.items() if id(it) not in ignored}


def as_module(tensors: Mapping[str, Tensor], models: Iterable[nn.Module] = ()) -> nn.Module:
    """A module of just these tensors, for the functions of `bf` that take a model."""
    module, ignored = nn.Module(), _ignored(models)
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    ignore_as_ddp_does(module, (name for name, it in tensors.items() if id(it) in ignored))
    return module


def is_readable(tensor: Tensor) -> bool:
    """False for sparse tensors, and for those whose values are in others, as torchao's are."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and not hasattr(tensor, "__tensor_flatten__")


def fingerprint(tensor: Tensor) -> int:
    """A 64-bit hash of the values, computed on their device. It is 0 if they are not readable."""
    if not is_readable(tensor):
        return 0
    flat = tensor.data.as_subclass(Tensor).contiguous().view(-1)
    words = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
    total = torch.tensor(len(words), device=words.device)
    for chunk in words.split(_CHUNK):
        terms = (chunk.long() + (torch.arange(len(chunk), device=words.device) << 32)) * _MULTIPLIER
        # Without this shift the hash would be linear, and blind to changes that add up to zero.
        total = total * _MULTIPLIER + (terms ^ (terms >> 29)).sum()
    return int(total)


def differing(tensors: Mapping[str, Tensor]) -> Tensors:
    """Collective. Those that are not the same on all ranks, or are trained and not readable."""
    prints = [len(tensors), *map(fingerprint, tensors.values())]
    rows = bf.allgather(torch.tensor([prints], device="cpu"))
    _, *verdicts = (rows != rows[0]).any(0).tolist()
    return {
        key: tensor
        for (key, tensor), differs in zip(tensors.items(), verdicts, strict=True)
        if differs or (tensor.requires_grad and not is_readable(tensor))
    }


def make_equal(tensors: Tensors) -> None:
    """Collective. Give all ranks the first one's values, as DDP's constructor does."""
    # A newcomer replays each earlier allgather, which it can do only for small ones.
    if not bf.is_elastic():
        unknown = {name: it for name, it in tensors.items() if not (is_readable(it) or it.is_meta)}
        tensors = differing(tensors) | unknown
    if tensors:
        bf.broadcast_parameters(tensors, bf.alive_ranks()[0])
