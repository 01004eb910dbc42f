"""Records a model's forward and backward passes in the timeline."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from bluefog._group import Group


class _Switch:
    """A hook that ends one activity and begins the next."""

    def __init__(self, group: Group, track: str, activity: str) -> None:
        self._group, self._track, self._activity = group, track, activity

    def __call__(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._group.is_open and torch.is_grad_enabled():
            self._group.timeline_end_activity(self._track)
            self._group.timeline_start_activity(self._track, self._activity)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a built-in that takes any arguments and does nothing.
        return partial, (sys.audit, "bluefog.copied_hook")


class Activities:
    """Records each forward pass, and the time from its end to the step."""

    def __init__(self, group: Group, track: str, models: Sequence[nn.Module]) -> None:
        self._group, self._track, self._models = group, track, models
        self._handles: list[RemovableHandle] = []

    def turn_on(self) -> None:
        self.turn_off()
        for model in self._models:
            self._handles += [
                model.register_forward_pre_hook(_Switch(self._group, self._track, "FORWARD")),
                model.register_forward_hook(_Switch(self._group, self._track, "GRADIENT COMPT.")),
            ]

    def turn_off(self) -> None:
        self.end()
        while self._handles:
            self._handles.pop().remove()

    def end(self) -> None:
        if self._handles and self._group.is_open:
            self._group.timeline_end_activity(self._track)
