"""One rank's models, optimizers and generators, as the sections of its part."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from bluefog.torch._checkpoint import _optimizers
from bluefog.torch._checkpoint._part import Part
from bluefog.torch._checkpoint._random import random_state, set_random_state
from bluefog.torch._checkpoint._team import CheckpointError
from bluefog.torch._optimizer import Models, as_models

State: TypeAlias = dict[str, Any]
#: Leads to a tensor in a state: ("models", index, name) or ("loose", index).
Address: TypeAlias = tuple[Any, ...]


def form(tensor: Any) -> str:
    if not isinstance(tensor, Tensor):
        return type(tensor).__name__
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


def spelled(address: Address) -> str:
    return f"{address[0]}" + "".join(f"[{key!r}]" for key in address[1:])


def addressed(state: State) -> dict[Address, Any]:
    """The entries of the models, and the loose parameters."""
    entries: dict[Address, Any] = {("loose", i): tensor for i, tensor in enumerate(state["loose"])}
    for index, model in enumerate(state["models"]):
        entries |= {("models", index, name): value for name, value in model.items()}
    return entries


def _backup(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value if is_lazy(value) else value.detach().to("cpu", copy=True)


class Training:
    """What the caller has passed."""

    def __init__(self, model: Models, optimizer: Optimizer | Iterable[Optimizer] | None) -> None:
        # So that names are the same with and without torch.compile.
        self._models: list[nn.Module] = [getattr(m, "_orig_mod", m) for m in as_models(model)]
        self._optimizers = _optimizers.as_optimizers(optimizer)
        own = {id(p): p for module in self._models for p in module.parameters()}
        held = {id(p): p for each in self._optimizers for p in _optimizers.parameters_of(each)}
        #: The optimizers' parameters that are in no model.
        self._loose = [parameter for key, parameter in held.items() if key not in own]
        devices = (parameter.device for parameter in (own | held).values())
        self._gpu = next((device for device in devices if device.type == "cuda"), None)

    def _tensors(self, keep_vars: bool) -> State:
        models = [module.state_dict(keep_vars=keep_vars) for module in self._models]
        return {"models": models, "loose": list(self._loose)}

    def _leaves(self) -> dict[Address, Tensor]:
        return {
            address: value
            for address, value in addressed(self._tensors(keep_vars=True)).items()
            if isinstance(value, Tensor) and not is_lazy(value) and value.is_leaf
        }

    def settle(self) -> None:
        for optimizer in self._optimizers:
            _optimizers.settle(optimizer)

    def state(self) -> State:
        """It shares memory with the models and optimizers."""
        leaves = self._leaves().items()
        weights = {id(p): w for each in self._optimizers for p, w in _optimizers.weights_of(each)}
        return self._tensors(keep_vars=False) | {
            "weights": {address: weights[id(x)] for address, x in leaves if id(x) in weights},
            "gradients": {address: x.grad for address, x in leaves if x.grad is not None},
            "optimizers": [_optimizers.record_of(optimizer) for optimizer in self._optimizers],
            "random": random_state(self._gpu),
        }

    def read(self, part: Part) -> State:
        """The state in `part`, once it is known to fit."""
        with part.opened() as reader:
            state = {name: reader.read(name) for name in ("models", "gradients", "random")}
            state["extra"] = reader.read("extra", gpu=self._gpu)
            for name in ("loose", "optimizers"):
                state[name] = reader.read(name, gpu=self._gpu) if self._optimizers else []
        if misfit := self._misfit(state):
            raise CheckpointError(f"{part.path} does not fit: {misfit}")
        return state

    def _misfit(self, state: State) -> str | None:
        if len(state["models"]) != len(self._models):
            return f"it has {len(state['models'])} models, but {len(self._models)} were given"
        classes = [record["class"] for record in state["optimizers"]]
        if classes != (given := [type(optimizer).__name__ for optimizer in self._optimizers]):
            return f"its optimizers are {classes}, but {given} were given"
        saved, own = addressed(state), addressed(self._tensors(keep_vars=True))
        for address in own | saved:
            name = spelled(address)
            if address not in saved or address not in own:
                return f"it lacks {name}" if address in own else f"there is no place for {name}"
            # Some modules resize their buffers as they load, so those are theirs to check.
            is_fixed = isinstance(own[address], nn.Parameter) or address[0] == "loose"
            if is_fixed and not is_lazy(own[address]):
                there, here = form(saved[address]), form(own[address])
                if there != here:
                    return f"{name} is {there} there, but {here} here"
        return None

    def backup(self) -> Callable[[], None]:
        """Gives what undoes a `load`. The optimizers' state needs no copy, as that is replaced."""
        state = self.state()
        state["loose"] = [_backup(parameter) for parameter in state["loose"]]
        for model in state["models"]:
            model.update({name: _backup(value) for name, value in model.items()})
        return partial(self.load, state)

    def load(self, state: State) -> None:
        for module, saved in zip(self._models, state["models"], strict=True):
            module.load_state_dict(saved)
        with torch.no_grad():
            for parameter, saved in zip(self._loose, state["loose"], strict=True):
                parameter.copy_(saved)
        for address, leaf in self._leaves().items():
            gradient = state["gradients"].get(address)
            leaf.grad = None if gradient is None else gradient.to(leaf.device)
        for optimizer, record in zip(self._optimizers, state["optimizers"], strict=True):
            _optimizers.load_record(optimizer, record)
        set_random_state(state["random"], self._gpu)

    def resume(self, state: State) -> None:
        """Collective. The part of loading that cannot be undone, once all ranks have loaded."""
        for optimizer, record in zip(self._optimizers, state["optimizers"], strict=True):
            _optimizers.resume(optimizer, record)
