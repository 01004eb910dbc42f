"""Hearing of forward and backward passes. A step gives the right result even if none is heard."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from bluefog import _session

#: For each parameter of a wrapped optimizer, the hooks of the wrapper that used it last.
_claims = WeakIdKeyDictionary()
_silenced = 0


@contextmanager
def silenced() -> Iterator[None]:
    """Forward passes in this block start nothing."""
    global _silenced
    _silenced += 1
    try:
        yield
    finally:
        _silenced -= 1


def is_claimed(parameter: Tensor) -> bool:
    """Whether some wrapped optimizer has held this parameter."""
    return parameter in _claims


def at_end_of_backward(action: Callable[[], None]) -> None:
    """Run `action` when this backward run ends, after all that has been asked for so far."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


class Listener(Protocol):
    def before_forward(self) -> None:
        """A forward pass that may lead to a step is about to run."""

    def after_gradient(self, parameter: Tensor) -> None:
        """Backward has added to this parameter's gradient."""

    def after_backward(self) -> None:
        """The outermost backward run has ended."""


class _ForwardHook:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        if module.training and torch.is_grad_enabled() and not _silenced and _session.is_active():
            self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a hook that returns the arguments as they are. It is made of
        # built-ins, so that a pickled model loads without this package.
        return partial, (dict.get, {})


class Hooks:
    """One optimizer's hooks. Those of another optimizer on the same parameters are taken off, so
    that running a notebook's cell again leaves none behind."""

    def __init__(self, listener: Listener, models: Sequence[nn.Module]) -> None:
        self._listener, self._models = listener, models
        self._handles: list[RemovableHandle] = []
        self._wanted: object = None
        self._task: int | None = None
        self._in_backward = False

    def attach(self, own: Sequence[Tensor], forward: bool, backward: Sequence[Tensor]) -> None:
        """Claim `own`, and listen to the models if `forward`, and to the tensors of `backward`."""
        wanted = list(map(id, own)), forward, list(map(id, backward))
        if wanted == self._wanted:
            return
        self.detach()
        for parameter in own:
            if (claim := _claims.get(parameter)) and (hooks := claim()):
                hooks.detach()
            _claims[parameter] = weakref.ref(self)
        # The models' hooks also keep this object alive, which the parameters' do not.
        for model in self._models if forward or backward else ():
            # TorchScript modules take no hooks.
            with suppress(RuntimeError):
                hook = _ForwardHook(self._listener.before_forward)
                self._handles.append(model.register_forward_pre_hook(hook))
        for parameter in backward:
            self._handles.append(self._listen_to(parameter))
        self._wanted = wanted

    def _listen_to(self, parameter: Tensor) -> RemovableHandle:
        # torch never collects a cycle through a tensor's hook, so it must not hold us.
        owner = weakref.ref(self)

        @_disable_dynamo
        def hook(parameter: Tensor) -> None:
            if hooks := owner():
                hooks._on_gradient(parameter)

        # Frozen and lazy parameters refuse hooks, but may come into use before we next look.
        with torch._C.DisableTorchFunctionSubclass():
            was_trainable, parameter.requires_grad = parameter.requires_grad, True
            handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad = was_trainable
        return handle

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._wanted = None

    def _on_gradient(self, parameter: Tensor) -> None:
        if not _session.is_active():
            return
        self._in_backward = True
        if (task := torch._C._current_graph_task_id()) != self._task:
            self._task = task
            self._call_at_end()
        self._listener.after_gradient(parameter)

    def _call_at_end(self, *_: object) -> None:
        at_end_of_backward(self._on_end)

    @_disable_dynamo
    def _on_end(self) -> None:
        # Reentrant checkpointing runs a backward inside a node of the real one.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._call_at_end)
        elif self._in_backward:
            self._in_backward = False
            self._listener.after_backward()
