"""Converts one rank's models, optimizers and random generators to and from a checkpoint's state."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from bluefog._tensors.adapter import form_of
from bluefog.torch._checkpoint import _optimizers
from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._part import Part
from bluefog.torch._checkpoint._random import random_state, set_random_state
from bluefog.torch._checkpoint._values import Wrapped
from bluefog.torch._optimizer.broadcast import replace_entries
from bluefog.torch._optimizer.peers import chosen_groups
from bluefog.torch._optimizer.registry import local_among, stepper_of
from bluefog.torch._step.parameter_set import Models, as_models, local_tensors, parameters_of
from bluefog.torch._tensors.contents import is_wrapper, numbers_of, parts_of
from bluefog.torch._tensors.private_api import uncompiled
from bluefog.torch._tensors.shards import (
    Shard,
    describe_shards,
    is_sharded,
    local_value,
    place_of,
    shard_of,
)

State: TypeAlias = dict[str, Any]
#: Leads to a tensor in a state: ("models", index, name) or ("loose", index).
Address: TypeAlias = tuple[Any, ...]
#: For each tensor that is trained in a group or sharded: the group's ranks, and its `place_of`.
Layout: TypeAlias = dict[Address, tuple[Any, Any]]


def form(tensor: Any) -> str:
    if isinstance(tensor, Wrapped):
        parts = (f"{name} {form_of(part)}" for name, part in sorted(tensor.parts.items()))
        return ", ".join([tensor.form, *parts])
    return form_of(tensor) if isinstance(tensor, Tensor) else type(tensor).__name__


def _unwrapped(value: Any) -> Any:
    value = local_value(value)
    if not (isinstance(value, Tensor) and is_wrapper(value)):
        return value
    return Wrapped(
        f"{type(value).__name__} of {form_of(value)}", numbers_of(value), parts_of(value)
    )


def _rewrapped(saved: Any, own: Any) -> Any:
    """`own` with the saved values, if it is a wrapper."""
    if is_sharded(own):
        local_value(own).copy_(_rewrapped(saved, local_value(own)))
        return own
    if not isinstance(saved, Wrapped):
        return saved
    for name, part in parts_of(own).items():
        part.copy_(saved.parts[name])
    return own


def _difference(there: Any, here: Any) -> str | None:
    if form(there) != form(here):
        return f"is {form(there)} there, but {form(here)} here"
    # Another version of the class may have other attributes.
    for key in there.numbers.keys() & here.numbers.keys() if isinstance(here, Wrapped) else ():
        if there.numbers[key] != here.numbers[key]:
            return f"has {key} = {there.numbers[key]} there, but {here.numbers[key]} here"
    return None


def spelled(address: Address) -> str:
    return f"{address[0]}" + "".join(f"[{key!r}]" for key in address[1:])


def addressed(state: State) -> dict[Address, Any]:
    """The entries of the models, and the loose parameters."""
    entries: dict[Address, Any] = {("loose", i): tensor for i, tensor in enumerate(state["loose"])}
    for index, model in enumerate(state["models"]):
        entries |= {("models", index, name): value for name, value in model.items()}
    return entries


def _backup(value: Any) -> Any:
    if isinstance(value, Wrapped):
        return value._replace(parts={name: _backup(it) for name, it in value.parts.items()})
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value if is_lazy(value) else value.detach().to("cpu", copy=True)


class Training:
    """The models and optimizers that were passed to a save or a load."""

    def __init__(self, model: Models, optimizer: Optimizer | Iterable[Optimizer] | None) -> None:
        given = as_models(model)
        self._models = list(map(uncompiled, given))
        self._optimizers = _optimizers.as_optimizers(optimizer)
        self.steppers = list(filter(None, map(stepper_of, self._optimizers)))
        own = {id(p): p for module in self._models for p in module.parameters()}
        held = {id(p): p for each in self._optimizers for p in parameters_of(each)}
        #: The optimizers' parameters that are in no model.
        self.loose = [parameter for key, parameter in held.items() if key not in own]
        devices = (parameter.device for parameter in (own | held).values())
        self.gpu = next((device for device in devices if device.type == "cuda"), None)
        tensors = local_tensors([*given, *self._models]) | local_among(self.loose)
        local = {id(it.whole if isinstance(it, Shard) else it) for it in tensors}
        entries = addressed(self._tensors(keep_vars=True)).items()
        #: The tensors that are each rank's own.
        self.local = [address for address, value in entries if id(value) in local]
        self.parameters = {a for a, v in entries if a[0] == "loose" or isinstance(v, nn.Parameter)}
        self.attackers = max((it.algorithm.attackers for it in self.steppers), default=0)

    def _tensors(self, keep_vars: bool) -> State:
        models = [module.state_dict(keep_vars=keep_vars) for module in self._models]
        return {"models": models, "loose": list(self.loose)}

    def _leaves(self) -> dict[Address, Tensor]:
        return {
            address: shard_of(value)
            for address, value in addressed(self._tensors(keep_vars=True)).items()
            if isinstance(value, Tensor) and not is_lazy(value) and value.is_leaf
        }

    def layout(self) -> Layout:
        leaves = self._leaves()
        groups = chosen_groups(self._models, leaves.values())
        owners = {
            address: (tuple(groups[it].ranks) if it in groups else None, place_of(it))
            for address, it in leaves.items()
        }
        return {address: it for address, it in owners.items() if any(it)}

    def forms(self) -> list[str]:
        """A description of each tensor that all ranks have alike, and of each optimizer."""
        tensors = addressed(self._tensors(keep_vars=True)).items()
        return [
            f"{spelled(address)} is "
            + ("the rank's own" if address in self.local else "lazy" if is_lazy(it) else form(it))
            for address, it in tensors
        ] + [
            f"optimizer {index} is a {type(it).__name__} with groups of "
            f"{[len(group['params']) for group in it.param_groups]} parameters"
            for index, it in enumerate(self._optimizers)
        ]

    def settle(self) -> None:
        """Complete the exchanges in flight. All ranks have stopped stepping."""
        for stepper in self.steppers:
            stepper.gossip.raise_failure(wait=True)
            stepper.algorithm.settle(stepper.current)

    def state(self) -> State:
        """The state to save. It shares memory with the models and optimizers."""
        leaves = self._leaves().items()
        weights = {p: w for it in self.steppers for p, w in it.algorithm.weights(it.current)}
        state = self._tensors(keep_vars=False)
        state["loose"] = list(map(_unwrapped, state["loose"]))
        for model in state["models"]:
            model.update({name: _unwrapped(value) for name, value in model.items()})
        return state | {
            "weights": {address: weights[x] for address, x in leaves if x in weights},
            "gradients": {address: x.grad for address, x in leaves if x.grad is not None},
            "optimizers": [_optimizers.record_of(optimizer) for optimizer in self._optimizers],
            "random": random_state(self.gpu),
        }

    def for_other_ranks(self) -> State:
        """The sections that only a load on other ranks reads. All ranks have stopped stepping."""
        shares = defaultdict(list)
        for stepper in self.steppers:
            for parameter, *share in stepper.algorithm.shares(stepper.current):
                shares[parameter].append(share)
        by_address = [[address, *it] for address, x in self._leaves().items() for it in shares[x]]
        sections = {"local": self.local, "shares": by_address, "attackers": self.attackers}
        return sections | {"layout": self.layout()}

    def _numbers(self, addresses: Iterable[Address]) -> list[list[int]]:
        """For each optimizer, the numbers that these tensors have in its state."""
        entries = addressed(self._tensors(keep_vars=True))
        chosen = {id(entries.get(address)) for address in addresses}
        return [
            [number for number, p in enumerate(parameters_of(optimizer)) if id(p) in chosen]
            for optimizer in self._optimizers
        ]

    def keep_own(self, state: State, own: State, local: list[Address]) -> None:
        """Put into `state` the `local` tensors of `own`, and their optimizers' state."""
        saved, values = addressed(state), addressed(own)
        for address in (it for it in local if it in saved or it in values):
            place = state["loose"] if address[0] == "loose" else state["models"][address[1]]
            if address in values:
                place[address[-1]] = values[address]
            elif address[0] == "models":
                del place[address[-1]]
        records = zip(state["optimizers"], own["optimizers"], self._numbers(local), strict=False)
        for record, kept, numbers in records:
            replace_entries(record["state"], numbers, kept["state"]["state"])

    def read(self, part: Part) -> State:
        with part.opened() as reader:
            names = "models", "weights", "gradients", "random", "layout"
            state = {name: reader.read(name) for name in names}
            state["extra"] = reader.read("extra", gpu=self.gpu)
            for name in ("loose", "optimizers"):
                state[name] = reader.read(name, gpu=self.gpu) if self._optimizers else []
        return state

    def fit(self, state: State, part: Part) -> State:
        """Return `state`, which was read from `part`. Raise if it does not fit the models."""
        if misfit := self._misfit(state):
            raise CheckpointError(f"{part.path} does not fit: {misfit}")
        weights = {x: state["weights"].get(address, 1.0) for address, x in self._leaves().items()}
        for optimizer, record in zip(self._optimizers, state["optimizers"], strict=True):
            _optimizers.fit_push_sum(optimizer, record, weights)
        return state

    def _misfit(self, state: State) -> str | None:
        there, here = (
            describe_shards(it for _, it in of.values()) for of in (state["layout"], self.layout())
        )
        if there != here:
            return f"it has {there}, but this rank has {here}"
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
            there, here = saved[address], _unwrapped(own[address])
            is_fixed = address in self.parameters or Wrapped in (type(there), type(here))
            if is_fixed and not is_lazy(here) and (difference := _difference(there, here)):
                return f"{name} {difference}"
        return None

    def backup(self) -> Callable[[], None]:
        """Returns a function that undoes `load`. Optimizer state is replaced, so needs no copy."""
        state = self.state()
        state["loose"] = [_backup(parameter) for parameter in state["loose"]]
        for model in state["models"]:
            model.update({name: _backup(value) for name, value in model.items()})
        return partial(self.load, state)

    def load(self, state: State) -> None:
        for module, saved in zip(self._models, state["models"], strict=True):
            own, filled = module.state_dict(), copy.copy(saved)
            filled.update({name: _rewrapped(it, own.get(name)) for name, it in saved.items()})
            module.load_state_dict(filled)
        with torch.no_grad():
            for parameter, saved in zip(self.loose, state["loose"], strict=True):
                local_value(parameter).copy_(local_value(_rewrapped(saved, parameter)))
        for address, leaf in self._leaves().items():
            gradient = state["gradients"].get(address)
            leaf.grad = None if gradient is None else gradient.to(leaf.device)
        for optimizer, record in zip(self._optimizers, state["optimizers"], strict=True):
            _optimizers.load_record(optimizer, record)
        set_random_state(state["random"], self.gpu)

    def resume(self, state: State) -> None:
        """Collective. The part of loading that cannot be undone, once all ranks have loaded."""
        for optimizer, record in zip(self._optimizers, state["optimizers"], strict=True):
            _optimizers.resume(optimizer, record)
