"""The stages of a save and of a load."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from bluefog._group import Group
from bluefog.torch._checkpoint import _folder
from bluefog.torch._checkpoint._collective import CheckpointError, Collective
from bluefog.torch._checkpoint._drained import extras_of_drained
from bluefog.torch._checkpoint._finite import refuse_worse
from bluefog.torch._checkpoint._folder import Manifest
from bluefog.torch._checkpoint._part import Checksum, write_part
from bluefog.torch._checkpoint._resizing import resized_state
from bluefog.torch._checkpoint._training import State, Training

Folder: TypeAlias = str | os.PathLike[str]

_NOT_SHARED = "the ranks do not see the same folder; checkpoints need one that all hosts share"


def save(
    group: Group, folder: Folder, find_training: Callable[[], Training], extra: dict[str, Any]
) -> None:
    """See `save_checkpoint`."""
    together = Collective(group, "save_checkpoint")
    place, training = together.each(lambda: (Path(folder), find_training()))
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


def load(
    group: Group, folder: Folder, find_training: Callable[[], Training]
) -> dict[str, Any] | None:
    """See `load_checkpoint`."""
    together = Collective(group, "load_checkpoint")
    place, training = together.each(lambda: (Path(folder), find_training()))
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
