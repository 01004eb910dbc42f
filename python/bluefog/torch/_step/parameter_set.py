"""Which parameters an optimizer trains and mixes. A program may change that at any time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, filterfalse
from operator import is_
from typing import TypeAlias
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.optim import Optimizer

from bluefog.torch._step.hooks import has_owner
from bluefog.torch._tensors.private_api import ddp_ignore_list, is_ignored_by_ddp, uncompiled
from bluefog.torch._tensors.shards import Shard, reshard, shard_of

Models: TypeAlias = nn.Module | Iterable[nn.Module]
#: A parameter or buffer, a module, or the name of one in the model.
Part: TypeAlias = Tensor | nn.Module | str

_LAZY = (UninitializedParameter, UninitializedBuffer)
#: An attribute of a module: the names of its tensors that a wrapper has excluded. Names, because
#: converting a module replaces its buffers; an attribute, so that copies of the model have it too.
_EXCLUDED = "_bluefog_excluded"
#: The modules that have that attribute. They may outlive the wrapper that set it.
with_exclusions: WeakSet[nn.Module] = WeakSet()


def as_models(model: Models) -> list[nn.Module]:
    """The modules, with any that FSDP has left whole sharded again."""
    models = (
        list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    )
    for module in models:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, not {type(module).__name__}"
            )
    reshard(models)
    return models


def as_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order in which `state_dict()` numbers them."""
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _excluded(module: nn.Module) -> tuple[str, ...]:
    return tuple(vars(module).get(_EXCLUDED, ()))


def attributes_of(models: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Every parameter and buffer, with the module that holds it and its name there."""
    for module in chain.from_iterable(model.modules() for model in models):
        for named in module.named_parameters, module.named_buffers:
            for name, tensor in named(recurse=False, remove_duplicate=False):
                yield module, name, shard_of(tensor)


def _tensors_of(part: Part, models: Sequence[nn.Module]) -> list[Tensor]:
    """Empty for a name that no model has."""
    if isinstance(part, Tensor):
        return [shard_of(part)]
    if isinstance(part, nn.Module):
        return list(map(shard_of, [*part.parameters(), *part.buffers()]))
    if not isinstance(part, str):
        raise TypeError(f"exclude takes tensors, modules and their names, not {part!r}")
    found = []
    for model in models:
        named = uncompiled(model)
        for name, tensor in chain(
            named.named_parameters(remove_duplicate=False),
            named.named_buffers(remove_duplicate=False),
        ):
            found += [shard_of(tensor)] * f"{name}.".startswith(f"{part}.")
    return found


def local_tensors(models: Sequence[nn.Module]) -> set[Tensor]:
    """The parameters and buffers that are each rank's own: those that a wrapper has excluded, and
    those on DDP's ignore list."""
    local = {
        tensor
        for module, name, tensor in attributes_of(models)
        if name in _excluded(module) or is_ignored_by_ddp(tensor)
    }
    for module in chain.from_iterable(model.modules() for model in models):
        for name in ddp_ignore_list(module):
            local.update(_tensors_of(name, [module]))
    return local


class ParameterSet:
    """One optimizer's parameters, with a `Shard` for each DTensor. It is read several times a
    step, so it avoids per-tensor calls."""

    def __init__(
        self, inner: Optimizer, models: Sequence[nn.Module], exclude: Part | Iterable[Part]
    ) -> None:
        self._inner, self.models = inner, models
        self._of_models = list(dict.fromkeys(shard_of(p) for it in models for p in it.parameters()))
        #: The optimizer's parameters as last seen, those without repeats, and the models' others.
        self._seen: list[Tensor] = []
        self._own: list[Tensor] = []
        self._others = self._of_models
        self._shards: list[Shard] = []
        self._places = {id(p): place for place, p in enumerate(self._of_models)}
        #: Inside `unchanging`.
        self._trainable: list[Tensor] | None = None
        #: The tensors that stay each rank's own.
        self.local = self._exclude([exclude] if isinstance(exclude, Part) else exclude)

    def _exclude(self, parts: Iterable[Part]) -> set[Tensor]:
        """What an earlier wrapper has excluded stays so, unless this one's optimizer holds it."""
        own, attributes = set(self.own()), list(attributes_of(self.models))
        known, chosen = own.union(tensor for *_, tensor in attributes), set()
        for part in parts:
            tensors = _tensors_of(part, self.models)
            if not known.issuperset(tensors) or (isinstance(part, str) and not tensors):
                what = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
                raise ValueError(f"exclude has {what} that is not in the model or the optimizer")
            chosen.update(tensors)
        for module, name, tensor in attributes:
            names = _excluded(module)
            if tensor in chosen and name not in names:
                vars(module)[_EXCLUDED] = (*names, name)
                with_exclusions.add(module)
            elif tensor not in chosen and tensor in own and name in names:
                vars(module)[_EXCLUDED] = tuple(other for other in names if other != name)
        return chosen | local_tensors(self.models)

    @property
    def has_shards(self) -> bool:
        return bool(self._shards)

    def own(self) -> list[Tensor]:
        """The inner optimizer's parameters. Do not change the list."""
        held = parameters_of(self._inner)
        if len(held) != len(self._seen) or not all(map(is_, held, self._seen)):
            own = dict.fromkeys(map(shard_of, held))
            self._seen, self._own = held, list(own)
            self._others = [p for p in self._of_models if p not in own]
            self._shards = [p for p in (*own, *self._others) if isinstance(p, Shard)]
        for shard in self._shards:
            shard.follow()
        return self._own

    def candidates(self) -> list[Tensor]:
        """`own`, and the models' parameters that no wrapper has held, without the excluded ones."""
        parameters = [*self.own(), *filterfalse(has_owner, self._others)]
        return [p for p in parameters if p not in self.local] if self.local else parameters

    def everything(self) -> list[Tensor]:
        """All parameters of the optimizer and models, in an order independent of other wrappers."""
        return [*self.own(), *self._others]

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """In the block `trainable` gives what it gave at the start, which saves looking again."""
        trainable = self.trainable()
        self._trainable = None if self._shards else trainable
        try:
            yield
        finally:
            self._trainable = None

    def trainable(self) -> list[Tensor]:
        if self._trainable is not None:
            return self._trainable.copy()
        # Some loops freeze a module again between backward and step. `isinstance` would run
        # Python code in the metaclass of `Parameter`.
        return [
            p
            for p in self.candidates()
            if (p.requires_grad or p.grad is not None) and not issubclass(type(p), _LAZY)
        ]

    def in_order_of_models(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """That is about the order of a forward pass, whatever the optimizer's groups are."""
        return sorted(parameters, key=lambda p: self._places.get(id(p), -1))

    def trained(self) -> list[Tensor]:
        """Those of `trainable` that the inner optimizer holds, in the order of the models."""
        trainable, others = self.trainable(), set(map(id, self._others))
        return self.in_order_of_models(p for p in trainable if id(p) not in others)

    def shared(self) -> list[Tensor]:
        """The parameters and buffers that start the same on all ranks."""
        buffers = dict.fromkeys(shard_of(it) for model in self.models for it in model.buffers())
        tensors = [*self.candidates(), *(b for b in buffers if b not in self.local)]
        return [tensor for tensor in tensors if not isinstance(tensor, _LAZY)]

    def name_of(self, parameter: Tensor) -> str:
        """The parameter's name or number, for error messages."""
        named = chain.from_iterable(model.named_parameters() for model in self.models)
        name = next((name for name, p in named if shard_of(p) is parameter), None)
        places = (i for i, p in enumerate(self.own()) if p is parameter)
        return repr(name) if name else f"parameter {next(places)} of the optimizer"
