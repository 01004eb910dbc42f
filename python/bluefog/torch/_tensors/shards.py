"""Lets a DTensor parameter, such as FSDP2's, pass for the plain tensor that is this rank's part.

A model is then sharded over the ranks of a *replica*. Ranks that hold the same part of different
replicas gossip with one another, and all but the inner optimizer sees only `Shard`s.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bluefog.torch._tensors.private_api import local_part

#: By the id of the whole. torch refuses to convert a parameter that has a weak reference to it.
_shards: WeakValueDictionary[int, "Shard"] = WeakValueDictionary()
#: For each DTensor that is a gradient, its local part, which must be the same object each time.
_gradients = WeakIdKeyDictionary()


def is_sharded(value: object) -> bool:
    # Importing that module takes a second, and a program that has DTensors has done so.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def spread_like(local: Tensor, whole: Any) -> Tensor:
    """The DTensor that is laid out as `whole`, and of which this rank holds `local`."""
    layout = whole.device_mesh, whole.placements
    spread: Tensor = type(whole).from_local(
        local, *layout, shape=whole.shape, stride=whole.stride()
    )
    return spread


def _of_whole(name: str) -> Any:
    return property(lambda self: getattr(self.whole, name))


class Shard(nn.Parameter):
    """Shares its memory and its gradient with this rank's part of `whole`."""

    whole: Any
    _source: Tensor | None = None
    requires_grad, grad_dtype = _of_whole("requires_grad"), _of_whole("grad_dtype")

    def follow(self) -> None:
        """FSDP replaces the memory: at the first forward pass, in a load, or in `to`."""
        if self._source is not (local := local_part(self.whole)):
            self.data = self._source = local

    @property
    def grad(self) -> Tensor | None:
        whole = self.whole
        if whole.grad is None:
            return None
        if whole.grad not in _gradients:
            if whole.grad.placements != whole.placements:
                whole.grad = whole.grad.redistribute(placements=whole.placements)
            _gradients[whole.grad] = local_part(whole.grad)
        local: Tensor = _gradients[whole.grad]
        return local

    @grad.setter
    def grad(self, local: Tensor | None) -> None:
        self.whole.grad = None if local is None else spread_like(local, self.whole)
        if local is not None:
            _gradients[self.whole.grad] = local


def shard_of(tensor: Tensor) -> Tensor:
    """The `Shard` of a DTensor. Any other tensor stays as it is."""
    if not is_sharded(tensor):
        return tensor
    if (shard := _shards.get(id(tensor))) is None:
        shard = _shards[id(tensor)] = Shard(local_part(tensor).detach(), requires_grad=False)
        shard.whole = tensor
    shard.follow()
    return shard


def local_value(value: Any) -> Any:
    return local_part(value).detach() if is_sharded(value) else value


def reshard(models: Iterable[nn.Module]) -> None:
    """After a forward pass alone, FSDP keeps whole parameters, which would hide the shards."""
    if kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
        for module in (it for model in models for it in model.modules() if isinstance(it, kind)):
            module.reshard()


def place_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """For a `Shard`: this rank's coordinates in its mesh, and that mesh's shape."""
    if not isinstance(tensor, Shard):
        return None
    mesh = tensor.whole.device_mesh
    return tuple(mesh.get_coordinate()), tuple(mesh.shape)


def describe_shards(places: Iterable[Any]) -> str:
    """From the `place_of` some tensors. It is the same on the ranks that hold the same part."""
    texts = {f"{list(it[0])} of a mesh of shape {list(it[1])}" for it in places if it}
    return f"the shard at {' and '.join(sorted(texts))}" if texts else "the whole model"


def sum_over_shards(values: Iterable[tuple[Tensor, float]]) -> float:
    """Collective in the replica. Each tensor has a number, such as the square of its norm. This
    adds those of all parts of the tensors, and counts a part once even if several ranks hold it."""
    sums: dict[Any, float] = {}
    for tensor, value in values:
        whole = tensor.whole if isinstance(tensor, Shard) else None
        layout = None if whole is None else (whole.device_mesh, whole.placements)
        sums[layout] = sums.get(layout, 0.0) + value
    total = sums.pop(None, 0.0)
    for (mesh, placements), value in sums.items():
        from torch.distributed.tensor import DTensor, Partial

        terms = [it if it.is_replicate() else Partial() for it in placements]
        own = torch.tensor(value, dtype=torch.float64, device="cpu")
        total += float(DTensor.from_local(own, mesh, terms).full_tensor())
    return total


def with_local_state(state: dict[str, Any], parameters: Sequence[Any]) -> dict[str, Any]:
    """An optimizer's `state_dict()`, with this rank's part in place of each DTensor."""
    if not any(map(is_sharded, parameters)):
        return state
    local = {}
    for number, entries in state["state"].items():
        layout = parameters[number].shape, getattr(parameters[number], "placements", None)
        for name, it in entries.items():
            if is_sharded(it) and (it.shape, it.placements) != layout:
                raise TypeError(
                    f"the optimizer's {name} is not sharded as its parameter is, so it cannot be "
                    "saved or sent; use an optimizer whose state is, such as AdamW"
                )
        local[number] = {name: local_value(it) for name, it in entries.items()}
    return state | {"state": local}


def with_sharded_state(state: dict[str, Any], parameters: Sequence[Tensor]) -> dict[str, Any]:
    """The reverse."""

    def spread(value: Any, p: Tensor) -> Any:
        is_part = is_sharded(p) and getattr(value, "shape", None) == local_part(p).shape
        return spread_like(value, p) if is_part and p.dim() else value

    if not any(map(is_sharded, parameters)):
        return state
    entries = state["state"].items()
    return state | {
        "state": {i: {k: spread(v, parameters[i]) for k, v in it.items()} for i, it in entries}
    }
