"""Saves every rank's own state beside a trainer's checkpoint, which has the mean model.

Each save makes a new subfolder with `bf.save_checkpoint`. The optimizer's state in the trainer's
checkpoint has that subfolder's name, its *tag*. So a checkpoint that was overwritten, or whose save
was cut short, is never resumed with the ranks' states of another.
"""

import json
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

import bluefog.torch as bf
from bluefog._trainers.job import check_all_are_at
from bluefog._trainers.mean import Mean
from bluefog._trainers.optimizer import TrainerOptimizer
from bluefog._trainers.tensors import as_module, differing, shared, tensors_of

_TAG = re.compile(r"ranks-[0-9a-f]{16}")
#: Lists the models' tensors that were saved. The others are frozen, and the same on all ranks.
_NAMES = "tensors.json"


class OwnState:
    """These models and optimizers, and a `GradScaler` if there is one."""

    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[TrainerOptimizer], scaler: Any
    ) -> None:
        self._models, self._optimizers, self._scaler = models, optimizers, scaler

    def save(self, folder: Path, mean: Mean) -> str:
        """Collective. Returns the tag. Call `sweep` once the trainer has written its checkpoint."""
        check_all_are_at("saving a checkpoint")
        # Only the first rank's folder has the model. Another's name for it may differ, as when that
        # has the time in it, or a metric that is not synchronized.
        first, tag = bf.allgather_object((str(folder), f"ranks-{secrets.token_hex(8)}"))[0]
        folder = Path(first)
        with mean.suspended():
            tensors = tensors_of(self._models)
            frozen = {
                name: it
                for name, it in shared(tensors, self._models).items()
                if isinstance(it, nn.Parameter) and not it.requires_grad
            }
            apart = differing(frozen)
            own = {name: it for name, it in tensors.items() if name in apart or name not in frozen}
            scaler = self._scaler.state_dict() if self._scaler else None
            module = as_module(own, self._models)
            bf.save_checkpoint(folder / tag, module, self._optimizers, scaler=scaler)
        if bf.rank() == bf.alive_ranks()[0] and not bf.is_newcomer():
            (folder / tag / _NAMES).write_text(json.dumps(list(own)), encoding="utf-8")
        for optimizer in self._optimizers:
            optimizer.saved_as = tag
        return tag

    @contextmanager
    def saving(self, folder: Path, mean: Mean) -> Iterator[str]:
        """Collective. The block writes the trainer's checkpoint."""
        tag = self.save(folder, mean)
        yield tag
        sweep(folder, keep=tag)

    def load(self, *folders: Path) -> None:
        """Collective, after the trainer has given every rank the mean and rank 0's optimizers. The
        states may be in any of the folders."""
        check_all_are_at("loading a checkpoint")
        tags = [it.loaded_from for it in self._optimizers if it.loaded_from]
        if tags and (found := _find(folders, tags[0])):
            self._load(found)
        else:
            # What the algorithm has kept for rank 0 is wrong for the others, so it starts afresh.
            for optimizer in self._optimizers:
                bf.broadcast_optimizer_state(optimizer, bf.alive_ranks()[0])
        for optimizer in self._optimizers:
            optimizer.loaded_from = optimizer.saved_as = None

    def _load(self, folder: Path) -> None:
        names = json.loads((folder / _NAMES).read_text(encoding="utf-8"))
        tensors = tensors_of(self._models)
        # `load_checkpoint` names a tensor that the models lack.
        module = as_module({name: tensors[name] for name in names if name in tensors}, self._models)
        if (extra := bf.load_checkpoint(folder, module, self._optimizers)) is None:
            raise bf.CheckpointError(f"{folder} has lost the ranks' states; remove it to go on")
        for optimizer in self._optimizers:
            optimizer.note_weights(are_own=True)
        if self._scaler and extra["scaler"]:
            self._scaler.load_state_dict(extra["scaler"])


def _find(folders: Sequence[Path], tag: str) -> Path | None:
    """Collective."""
    places = [folder / tag for folder in folders if _TAG.fullmatch(tag)]
    found = next((place for place in places if (place / _NAMES).is_file()), None)
    if all(bf.allgather_object(found is not None)):
        return found
    warnings.warn(
        f"not all ranks find their own states in {folders[0] / tag}, so all resume from the mean "
        "model and rank 0's optimizer",
        stacklevel=1,
    )
    return None


def sweep(folder: Path, keep: str | None = None) -> None:
    """Have the first rank remove the other saves, and the folder if that leaves it empty."""
    if bf.rank() != bf.alive_ranks()[0] or not folder.is_dir():
        return
    for path in folder.iterdir():
        if _TAG.fullmatch(path.name) and path.name != keep:
            shutil.rmtree(path)
    if not any(folder.iterdir()):
        folder.rmdir()
