"""Hooks that report a model's forward and backward passes, so that an exchange can start early.

They only save time: a step gives the right result even if no hook has run.
"""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from bluefog._group import Group
from bluefog._turns import player
from bluefog.torch._tensors.private_api import (
    at_end_of_backward,
    current_autograd_node,
    current_backward,
    ignoring_subclasses,
    not_compiled,
    tree_map_only,
)
from bluefog.torch._tensors.shards import Shard, is_sharded

#: For each parameter of a wrapped optimizer, the hooks of the wrapper that used it last.
_owners = WeakIdKeyDictionary()
#: How many `silenced` blocks are open: in this process, or for each simulated rank.
_silenced: Counter[object] = Counter()


@contextmanager
def silenced() -> Iterator[None]:
    """Forward passes in this block start no exchange."""
    rank = player.get()
    _silenced[rank] += 1
    try:
        yield
    finally:
        _silenced[rank] -= 1
        if not _silenced[rank]:
            del _silenced[rank]


def has_owner(parameter: Tensor) -> bool:
    """Whether some wrapped optimizer has held this parameter."""
    return parameter in _owners


class Listener(Protocol):
    def before_forward(self) -> None:
        """A forward pass that may lead to a step is about to run."""

    def after_gradient(self, parameter: Tensor) -> None:
        """Backward has added to this parameter's gradient."""

    def after_backward(self) -> None:
        """The outermost backward run has ended."""


class ModuleHook:
    """The base of a hook that returns None, and that a copy of the model does not get."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy's hook takes any arguments and does nothing. It is made of the standard library,
        # so that a pickled model loads without this package.
        return partial, (logging.getLogger().log, -1, "")


class _ForwardHook(ModuleHook):
    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def __call__(self, module: nn.Module, _: object, *output: object) -> None:
        if torch.compiler.is_compiling():
            return
        if module.training and torch.is_grad_enabled() and player.get() not in _silenced:
            self._action(*output)


class Hooks:
    """One optimizer's hooks. Those of another optimizer on the same parameters are taken off, so
    that running a notebook's cell again leaves none behind."""

    def __init__(self, group: Group, listener: Listener, models: Sequence[nn.Module]) -> None:
        self._group, self._listener, self._models = group, listener, models
        self._handles: list[RemovableHandle] = []
        self._wanted: object = None
        self._task: int | None = None
        self._in_backward = False
        self.player = player.get()

    def is_alive(self) -> bool:
        return self._group.is_open

    @property
    def are_attached(self) -> bool:
        """False once another optimizer has taken over the parameters."""
        return self._wanted is not None

    def attach(self, own: Sequence[Tensor], forward: bool, backward: Sequence[Tensor]) -> None:
        """Take over `own`. Listen to the models if `forward`, and to the tensors of `backward`."""
        wanted = list(map(id, own)), forward, list(map(id, backward))
        if wanted == self._wanted:
            return
        self.detach()
        for parameter in own:
            if (owner := _owners.get(parameter)) and (hooks := owner()):
                if hooks.player not in (None, self.player) and hooks.is_alive():
                    raise ValueError(
                        "two simulated ranks share a parameter; build the model inside the "
                        "program, or give each rank a copy.deepcopy of it"
                    )
                hooks.detach()
            _owners[parameter] = weakref.ref(self)
        # The models' hooks also keep this object alive, which the parameters' do not.
        for model in self._models if forward or backward else ():
            # TorchScript modules take no hooks.
            with suppress(RuntimeError):
                hook = _ForwardHook(self._on_forward)
                self._handles.append(model.register_forward_pre_hook(hook))
        # FSDP leaves the shards' gradients alone in a pass for which it has been told not to sync.
        for model in self._models if any(isinstance(it, Shard) for it in backward) else ():
            self._handles.append(model.register_forward_hook(_ForwardHook(self._watch_output)))
        for parameter in backward:
            self._handles.append(self._listen_to(parameter))
        self._wanted = wanted

    def _listen_to(self, parameter: Tensor) -> RemovableHandle:
        # torch never collects a cycle through a tensor's hook, so the hook holds `self` weakly.
        method = weakref.WeakMethod(self._on_gradient)

        @not_compiled
        def hook(parameter: Tensor) -> None:
            if on_gradient := method():
                on_gradient(parameter)

        parameter = parameter.whole if isinstance(parameter, Shard) else parameter
        # Frozen and lazy parameters refuse hooks, but may come into use before we next look.
        with ignoring_subclasses():
            was_trainable, parameter.requires_grad = parameter.requires_grad, True
            handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad = was_trainable
        return handle

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._wanted = None

    def _on_forward(self) -> None:
        if self._group.is_open:
            self._listener.before_forward()

    def _watch_output(self, output: object) -> None:
        def on_gradient(_: Tensor) -> None:
            self._in_backward, self._task = True, current_backward()
            # In two steps, so that FSDP's own last callback comes first.
            at_end_of_backward(self._call_at_end)

        tree_map_only(Tensor, lambda it: it.requires_grad and it.register_hook(on_gradient), output)

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self._group.is_open:
            return
        self._in_backward = True
        if (task := current_backward()) != self._task:
            self._task = task
            self._call_at_end()
        # FSDP may add to a gradient again, and its version would not show that.
        if not is_sharded(parameter):
            self._listener.after_gradient(parameter)

    def _call_at_end(self, *_: object) -> None:
        at_end_of_backward(self._on_end)

    @not_compiled
    def _on_end(self) -> None:
        # Reentrant checkpointing runs a backward inside a node of the real one.
        if (outer := current_autograd_node()) is not None:
            outer.register_hook(self._call_at_end)
        elif self._in_backward:
            self._in_backward = False
            self._listener.after_backward()
