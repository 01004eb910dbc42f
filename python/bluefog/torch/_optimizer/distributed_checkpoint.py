"""Keeps `torch.distributed.checkpoint` from saving a patchwork of different ranks' tensors.

It takes all replicas to be equal, and so has each tensor written by any one of them. It has no
hook, so the dicts that it is given look at who is reading them.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import nn

from bluefog.torch._step.hooks import ModuleHook
from bluefog.torch._tensors.private_api import after_state_dict

_SAVER = "torch.distributed.checkpoint.state_dict_saver"
#: Its `get_state_dict` may move the tensors to another dict, and drops an algorithm's state.
_CONVERTER = "torch.distributed.checkpoint.state_dict"

_guarded: WeakSet[nn.Module] = WeakSet()
#: The modules that hold the mean of the ranks' at present.
_averaged: WeakSet[nn.Module] = WeakSet()


def _refuse_call_from(module: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = [it for it in frames if it.f_globals.get("__name__") == module]
    # With `no_dist` a rank writes all of its own state.
    if inside and not any(it.f_locals.get("no_dist") for it in inside):
        raise RuntimeError(
            "torch.distributed.checkpoint takes all replicas to be equal, and would save pieces "
            "of different ranks' states; to resume, use bf.save_checkpoint, or for the mean model "
            "take its state inside `with bf.averaged(model):`; under a key that differs on each "
            "rank, pass dict(state)"
        )


def _guard(state: OrderedDict[str, Any]) -> None:
    """It changes the one object, and not its class, by which torch's pytrees go."""

    def items() -> Any:
        _refuse_call_from(_SAVER)
        return OrderedDict.items(state)

    def reduce() -> tuple[Any, ...]:
        kept = {name: it for name, it in vars(state).items() if name not in added}
        return OrderedDict, (), kept or None, None, iter(OrderedDict.items(state))

    added = {"items": items, "__reduce__": reduce}
    vars(state).update(added)


class _Hook(ModuleHook):
    def __call__(self, module: nn.Module, state: dict[str, Any], *_: object) -> None:
        if module not in _averaged:
            _refuse_call_from(_CONVERTER)
            if type(state) is OrderedDict:
                _guard(state)


def _is_in_use() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def guard_models(models: Sequence[nn.Module]) -> None:
    """For models that differ from rank to rank from now on."""
    for model in models if _is_in_use() else ():
        if model not in _guarded:
            _guarded.add(model)
            after_state_dict(model, _Hook())


def guarded_optimizer_state(state: dict[str, Any]) -> dict[str, Any]:
    if not _is_in_use():
        return state
    _refuse_call_from(_CONVERTER)
    _guard(state := OrderedDict(state))
    return state


@contextmanager
def holding_the_mean(models: Iterable[nn.Module]) -> Iterator[None]:
    """In the block, these models may be saved."""
    added = [it for model in models for it in model.modules() if it not in _averaged]
    _averaged.update(added)
    try:
        yield
    finally:
        _averaged.difference_update(added)
