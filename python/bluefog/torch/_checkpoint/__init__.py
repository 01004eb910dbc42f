"""Saving and loading all ranks' training state. docs/checkpoints.md has the format."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from bluefog._default_group import default_group
from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._stages import load, save
from bluefog.torch._checkpoint._training import Training
from bluefog.torch._step.parameter_set import Models

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizer | Iterable[Optimizer] | None,
    **extra: Any,
) -> None:
    """Replace the checkpoint in `folder` by every rank's present state. All ranks call it.

    Args:
        folder: The same one on all ranks. It is made if need be, and may hold other files.
        model: A module, or a list of them.
        optimizer: A wrapped or plain optimizer, a list of them, or None.
        **extra: This rank's own values, which `load_checkpoint` returns: numbers, strings,
            tensors, numpy arrays and the like, and containers of them. A rank that waits in
            `join` must have passed the same keywords to that.

    Raises:
        CheckpointError: On all ranks, if any has failed, or if a tensor that is finite in the
            folder's checkpoint no longer is. The folder still has a whole checkpoint, if it had
            one.
    """
    if not (group := default_group()).is_newcomer():
        save(group, folder, partial(Training, model, optimizer), extra)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizer | Iterable[Optimizer] | None,
) -> dict[str, Any] | None:
    """Go on from the checkpoint in `folder`. All ranks call it.

    If these ranks wrote it, each gets back its own state. Otherwise all get the mean of the models,
    the optimizer state and `extra` of the lowest rank that wrote it, and new random seeds.
    Tensors that are each rank's own stay so.

    Args:
        folder: As given to `save_checkpoint`.
        model: A module or a list of them, like those that were saved.
        optimizer: The same for optimizers. None leaves the saved ones out.

    Returns:
        The `extra` that was saved, which may be empty, or None if there is no checkpoint.

    Raises:
        CheckpointError: On all ranks, if a file is damaged or does not fit. Nothing is changed.
    """
    group, training = default_group(), partial(Training, model, optimizer)
    return group.recorded("load_checkpoint", partial(load, group, folder, training))
