"""The models and optimizers that a trainer has set up, with what DDP would have done for them."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

import bluefog.torch as bf
from bluefog._trainers.hooks import BeforeStateDict, EndsEvaluation
from bluefog._trainers.mean import Mean
from bluefog._trainers.optimizer import Options, TrainerOptimizer, is_stepping
from bluefog._trainers.own_state import OwnState
from bluefog._trainers.tensors import Tensors, make_equal, parameters_of, shared, tensors_of


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    return not set(parameters_of(optimizer)).isdisjoint(model.parameters())


class Replicas:
    def __init__(self, options: Options, meets_to_save: bool = False) -> None:
        self.options = options
        #: Whether a model's `save_pretrained` takes the mean, with the other ranks.
        self.meets_to_save = meets_to_save
        self.models: list[nn.Module] = []
        self.optimizers: list[TrainerOptimizer] = []
        self.mean = Mean(self._shared_tensors)
        self._hooks: list[RemovableHandle] = []

    def _shared_tensors(self) -> Tensors:
        return shared(tensors_of(self.models, self.optimizers), self.models)

    def add_model(self, model: nn.Module) -> None:
        """Collective. All ranks start from the first one's model."""
        tensors = shared(tensors_of([model], caches=True), [model])
        if any(hasattr(it, "device_mesh") for it in tensors.values()):
            raise ValueError(
                "the trainers take no sharded model; use GossipOptimizer in a loop of your own"
            )
        was_current = self.mean.is_current or not self.optimizers
        known = set(tensors_of(self.models, caches=True).values())
        if not known.issuperset(model.parameters()):
            make_equal({name: it for name, it in tensors.items() if it not in known})
            self.models.append(model)
        if was_current:
            self.mean.note_agreement()

    def add_optimizer(self, optimizer: Optimizer) -> TrainerOptimizer:
        """Collective, unless it is wrapped already."""
        if not isinstance(optimizer, TrainerOptimizer):
            was_current = self.mean.is_current
            known = set(tensors_of(self.models).values())
            everything = tensors_of([], [optimizer]).items()
            if loose := {name: it for name, it in everything if it not in known}:
                make_equal(loose)
            models = [model for model in self.models if _trains(optimizer, model)]
            self.optimizers.append(optimizer := self.options.wrap(optimizer, models))
            if was_current:
                self.mean.note_agreement()
        elif optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        optimizer.before_step = self.mean.release
        return optimizer

    def own_state(self, scaler: Any) -> OwnState:
        return OwnState(self.models, self.optimizers, scaler)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """As the method of a DDP around this model."""
        with ExitStack() as stack:
            for optimizer in self.optimizers:
                if _trains(optimizer, model):
                    stack.enter_context(optimizer.no_sync())
            yield

    # The rest is for Accelerate and Fabric, where the program has the loop.

    def watch(self, model: nn.Module) -> None:
        """Follow the program's use of a model that was added, or of a wrapper around it."""
        if not self._hooks and (bf.size() > 1 or bf.is_elastic()):
            # The hook is on all optimizers of the process, so it must not keep the models alive.
            hook = partial(_refuse_plain_optimizer, weakref.ref(self))
            self._hooks.append(handle := register_optimizer_step_pre_hook(hook))
            weakref.finalize(self, handle.remove)
        if not isinstance(model, torch.jit.ScriptModule):
            ends_evaluation = EndsEvaluation(self.mean)
            self._hooks.append(model.register_forward_pre_hook(ends_evaluation, prepend=True))
        if (bf.size() > 1 or bf.is_elastic()) and not self.options.acts_as_ddp:
            reading = BeforeStateDict(self.mean, lambda: self.optimizers, self.meets_to_save)
            for module in model.modules():
                is_saved = module in self.models or hasattr(type(module), "save_pretrained")
                if is_saved and not isinstance(module, torch.jit.ScriptModule):
                    self._hooks.append(module.register_state_dict_pre_hook(reading))

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @property
    def is_evaluating(self) -> bool:
        """Whether a model that is being trained is in evaluation mode, or gradients are off."""
        idle = (it for it in self.models if not (it.training and torch.is_grad_enabled()))
        return any(_trains(optimizer, model) for model in idle for optimizer in self.optimizers)

    def meet(self, place: str) -> None:
        """Collective. The models are the mean until their next training pass."""
        while not self.mean.hold(place):
            pass  # Another rank has needed the mean to save, and has yet to come here.
        # `bf.steps` takes what a model holds for the rank's own, when ranks come or go.
        if bf.is_elastic():
            self.mean.keep()

    def begin_loader(self) -> None:
        """The program has begun to iterate over a loader that the trainer has sharded."""
        # A newcomer cannot tell whether the others have stepped since they last met.
        if self.is_evaluating and (bf.is_elastic() or not self.mean.is_current):
            self.meet("an evaluation")


def _refuse_plain_optimizer(owner: weakref.ref[Replicas], optimizer: Optimizer, *_: Any) -> None:
    """Under DDP any optimizer gets averaged gradients. Here it would train each rank alone."""
    if torch.compiler.is_compiling() or is_stepping.get() or (replicas := owner()) is None:
        return
    if any(_trains(optimizer, model) for model in replicas.models):
        raise RuntimeError(
            f"this {type(optimizer).__name__} would train each rank's model alone; pass it to "
            "accelerator.prepare or fabric.setup, and step the optimizer that is returned"
        )
