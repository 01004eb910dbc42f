"""Saving and loading all ranks' training state. docs/checkpoints.md has the format."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from bluefog._default_group import default_group
from bluefog.torch._checkpoint import _folder
from bluefog.torch._checkpoint._collective import CheckpointError, Collective
from bluefog.torch._checkpoint._drained import extras_of_drained
from bluefog.torch._checkpoint._finite import refuse_worse
from bluefog.torch._checkpoint._folder import Manifest
from bluefog.torch._checkpoint._part import Checksum, write_part
from bluefog.torch._checkpoint._resizing import resized_state
from bluefog.torch._checkpoint._training import State, Training
from bluefog.torch._step.parameter_set import Models

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]

_NOT_SHARED = "the ranks do not see the same folder; checkpoints need one that all hosts share"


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
    together = Collective(default_group(), "save_checkpoint")
    place, training = together.each(lambda: (Path(folder), Training(model, optimizer)))
    drained = extras_of_drained(together, training, extra)
    generation = together.lowest(partial(_folder.begin, place))

    def write() -> Checksum:
        path = _folder.part_path(place, generation, together.rank)
        if not path.parent.is_dir():
            raise CheckpointError(f"{path.parent.absolute()} is not there: {_NOT_SHARED}")
        # Every rank has stopped stepping by now, so nothing more can reach its windows.
        training.settle()
        state = training.state() | training.for_other_ranks()
        refuse_worse(state, training.parameters, place, together.rank)
        return write_part(path, state | {"extra": extra, "joined": list(drained.items())})

    try:
        manifest = Manifest(generation, together.gather(write))
        together.lowest(partial(_folder.commit, place, manifest))
    except CheckpointError:
        with suppress(CheckpointError):
            together.lowest(partial(_folder.sweep, place))
        raise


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
    together = Collective(default_group(), "load_checkpoint")
    place, training = together.each(lambda: (Path(folder), Training(model, optimizer)))
    if (manifest := _agreed_manifest(together, place)) is None:
        return None
    parts = manifest.parts(place)
    state: State
    if list(parts) == together.ranks:
        state = together.each(
            lambda: training.fit(training.read(parts[together.rank]), parts[together.rank])
        )
    else:
        state = resized_state(together, training, parts)
    # A module's or optimizer's own code can still refuse, perhaps on one rank only.
    undo = together.each(training.backup)
    try:
        together.each(partial(training.load, state))
    except BaseException:
        # If a module also refuses its old state, the undo fails at the same place as the load did.
        with suppress(Exception):
            undo()
        raise
    training.resume(state)
    extra: dict[str, Any] = state["extra"]
    return extra


def _agreed_manifest(together: Collective, folder: Path) -> Manifest | None:
    (lowest, first), *others = together.gather(partial(_folder.read_manifest, folder)).items()
    for rank, manifest in others:
        if manifest != first:
            seen = [f"checkpoint {m.generation}" if m else "none" for m in (first, manifest)]
            raise CheckpointError(
                f"load_checkpoint: rank {lowest} finds {seen[0]}, but rank {rank} finds {seen[1]}: "
                + _NOT_SHARED
            )
    return first
