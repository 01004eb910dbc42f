"""Hooks on a model, by which a trainer follows what the program does with it."""

import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType

import torch
from torch import nn

import bluefog.torch as bf
from bluefog._caller import warn
from bluefog._trainers.mean import Mean
from bluefog._trainers.optimizer import TrainerOptimizer
from bluefog.torch._step.hooks import ModuleHook

#: Writes the checkpoints of `bf.save_checkpoint` and `bf.steps`.
_CHECKPOINTS = "bluefog.torch._checkpoint."
#: With this function `bf.steps` leaves all ranks with the mean.
_AVERAGING = "bluefog.torch._elastic.state", "average"
#: These read a model's state for purposes of their own.
_LIBRARIES = "accelerate", "bluefog", "lightning", "peft", "torch", "transformers"
_NOT_THE_MEAN = (
    "this state has one rank's own weights, not the mean of the ranks'; to save the mean, have all "
    "ranks enter `with bluefog.torch.averaged(model):`, or call accelerator.wait_for_everyone()"
)


def _saves_the_model(frame: FrameType) -> bool:
    """Whether this is a `save_pretrained` that has not been given a state to save."""
    if frame.f_code.co_name != "save_pretrained":
        return False
    arguments = {**frame.f_locals, **frame.f_locals.get("kwargs", {})}
    return arguments.get("state_dict") is None


class EndsEvaluation(ModuleHook):
    """Gives a rank its own model back at its next training forward pass."""

    def __init__(self, mean: Mean) -> None:
        self._mean = mean

    def __call__(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or not self._mean.is_held:
            return
        if module.training and torch.is_grad_enabled():
            self._mean.release()


class BeforeStateDict(ModuleHook):
    """Under DDP any rank's `state_dict()` is the model. Here it depends on who asks."""

    def __init__(
        self, mean: Mean, optimizers: Callable[[], Sequence[TrainerOptimizer]], can_meet: bool
    ) -> None:
        self._mean, self._optimizers, self._can_meet = mean, optimizers, can_meet

    def __call__(self, *_: object) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        calls = [(str(it.f_globals.get("__name__")), it.f_code.co_name) for it in frames]
        caller = next((module for module, name in calls if name != "state_dict"), "")
        if caller.startswith(_CHECKPOINTS):
            # A resumed run needs each rank's own model, even right after an evaluation.
            self._mean.release()
            for optimizer in self._optimizers() if _AVERAGING in calls else ():
                optimizer.note_weights(are_own=False)
        elif caller.startswith("bluefog."):
            return
        elif any(map(_saves_the_model, frames)):
            if self._is_own() and not (self._can_meet and self._meet()):
                warn(_NOT_THE_MEAN)
        elif caller.partition(".")[0] not in _LIBRARIES and self._is_own():
            warn(_NOT_THE_MEAN)

    def _is_own(self) -> bool:
        return any(it.has_own_weights for it in self._optimizers()) and not self._mean.is_current

    def _meet(self) -> bool:
        try:
            self._mean.hold("save_pretrained")
        except bf.PeerLostError:
            # The others have ended. An error would lose the only model that is left.
            return False
        return True
