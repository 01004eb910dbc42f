"""Keeps `torch.distributed.checkpoint` from saving a patchwork of different ranks' tensors.

It takes all replicas to be equal, and so has each tensor written by any one of them. It has no
hook, so the dicts that it is given look at who is reading them.
"""

import logging
import sys
import traceback
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import nn

from bluefog.torch._tensors.private_api import replace_state_dicts

_SAVER = "torch.distributed.checkpoint.state_dict_saver"
#: Its `get_state_dict` drops all of an optimizer's state that it does not know.
_CONVERTER = "torch.distributed.checkpoint.state_dict"

_guarded: WeakSet[nn.Module] = WeakSet()
#: The modules that hold the mean of the ranks' at present.
_averaged: WeakSet[nn.Module] = WeakSet()


def _refuse_call_from(module: str) -> None:
    frames = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == module for frame, _ in frames):
        raise RuntimeError(
            "torch.distributed.checkpoint takes all replicas to be equal, and would save pieces "
            "of different ranks' states; to resume, use bf.save_checkpoint, or for the mean model "
            "take its state_dict() inside `with bf.averaged(model):`"
        )


class OwnState(OrderedDict[str, Any]):
    """A `state_dict()` that differs from rank to rank."""

    def items(self) -> Any:
        _refuse_call_from(_SAVER)
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), vars(self) or None, None, iter(self.items())


def _own(state: dict[str, Any]) -> OwnState:
    own = OwnState(state)
    vars(own).update(getattr(state, "__dict__", {}))
    return own


class _Hook:
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> Any:
        return None if prefix or module in _averaged else _own(state)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a hook that does nothing, and loads without this package.
        return partial, (logging.getLogger().log, -1, "")


def _is_in_use() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def guard_models(models: Sequence[nn.Module]) -> None:
    """For models that differ from rank to rank from now on."""
    for model in models if _is_in_use() else ():
        if model not in _guarded:
            _guarded.add(model)
            replace_state_dicts(model, _Hook())


def guarded_optimizer_state(state: dict[str, Any]) -> dict[str, Any]:
    if not _is_in_use():
        return state
    _refuse_call_from(_CONVERTER)
    return _own(state)


@contextmanager
def holding_the_mean(models: Iterable[nn.Module]) -> Iterator[None]:
    """In the block, these models may be saved."""
    added = [it for model in models for it in model.modules() if it not in _averaged]
    _averaged.update(added)
    try:
        yield
    finally:
        _averaged.difference_update(added)
