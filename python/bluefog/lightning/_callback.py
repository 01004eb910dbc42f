"""The hooks that `GossipStrategy` needs before the program's. A strategy's own run after those."""

import torch
from lightning.pytorch import Callback, Trainer

from bluefog._trainers.mean import Mean


class FirstCallback(Callback):
    def __init__(self, mean: Mean) -> None:
        self._mean = mean
        #: The state of torch's generator in a checkpoint, until training has resumed from it.
        self._generator: torch.Tensor | None = None

    def on_validation_start(self, trainer: Trainer, _: object) -> None:
        if trainer.state.fn == "fit":
            self._mean.hold("validation")

    def on_train_end(self, *_: object) -> None:
        self._mean.hold("the end of training")

    def note_resumption(self) -> None:
        """To resume inside an epoch, Lightning starts its loaders once more than the unbroken run
        did. Each start draws a seed, which would shift all later random numbers."""
        self._generator = torch.get_rng_state()

    def _resume_inside_epoch(self) -> None:
        if self._generator is not None:
            torch.set_rng_state(self._generator)
        self._generator = None

    def on_train_epoch_start(self, *_: object) -> None:
        self._generator = None

    def on_train_batch_start(self, *_: object) -> None:
        self._resume_inside_epoch()

    def on_train_epoch_end(self, *_: object) -> None:
        self._resume_inside_epoch()
