"""The strategy for Lightning's Trainer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.fabric.strategies.strategy import Strategy as FabricStrategy
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from bluefog._trainers.optimizer import TAG
from bluefog._trainers.own_state import OwnState, sweep
from bluefog._trainers.private_api import AcceptedByFabric, stop_broadcasting_sigterm
from bluefog._trainers.replicas import Replicas
from bluefog.lightning._callback import FirstCallback
from bluefog.lightning._fabric import FabricGossipStrategy
from bluefog.lightning._parallel import (
    GossipInPlaceOfDdp,
    folder_to_save,
    folders_to_load,
    own_states_of,
)


class GossipStrategy(GossipInPlaceOfDdp, AcceptedByFabric, DDPStrategy):
    """Lightning's `DDPStrategy`, with gossip in the place of DDP. Fabric takes it too.

    Validation and checkpoints use the mean of the ranks' models, and every rank holds it when `fit`
    returns. Beside a checkpoint `x.ckpt`, the folder `x.ckpt.gossip` has each rank's own state,
    from which it resumes.

    It does not outlive a lost rank.

    Args:
        **kwargs: `algorithm`, `topology`, `compression`, `drift_correction` and
            `num_steps_per_communication`, as for `GossipOptimizer`. Also those of `DDPStrategy`,
            such as `timeout`.

    Raises:
        ValueError: With a hook of DDP, or a `start_method` that forks.
        RuntimeError: In a job that may lose ranks.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._arguments = dict(kwargs)
        self._trainer: Trainer | None = None
        self._loaded: tuple[Path, ...] = ()
        super().__init__(**kwargs)

    def _become_fabrics(self, precision: Any) -> None:
        """Fabric's strategies have the same methods with other arguments, so one class cannot serve
        both. Only Fabric sets `precision`, and it does so before it calls any of them."""
        if type(self) is not GossipStrategy:
            raise TypeError("for Fabric, derive your strategy from FabricGossipStrategy")
        arguments = self._arguments | {"accelerator": self.accelerator, "precision": precision}
        made = FabricGossipStrategy(**arguments)
        vars(self).clear()
        vars(self).update(vars(made))
        object.__setattr__(self, "__class__", FabricGossipStrategy)

    precision = property(fset=_become_fabrics)

    def setup_environment(self) -> None:
        """Start torch's process group, for logging and metrics, and join the gossip job."""
        super().setup_environment()
        self._join_job()

    def setup(self, trainer: Trainer) -> None:
        """Also puts a callback of ours first, which takes the mean of the models."""
        self._trainer = trainer
        stop_broadcasting_sigterm(trainer)
        super().setup(trainer)
        callbacks: list[Callback] = vars(trainer)["callbacks"]
        self._callback = FirstCallback(self.replicas.mean)
        others = [it for it in callbacks if not isinstance(it, FirstCallback)]
        callbacks[:] = [self._callback, *others]

    def configure_ddp(self) -> None:
        """Give all ranks rank 0's model. It is not wrapped in DDP."""
        assert self.model is not None
        self.replicas = Replicas(self.replicas.options)
        self.replicas.add_model(self.model)
        self.replicas.watch(self.model)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The wrapped optimizers. Callbacks and the `Tuner` may assign new ones."""
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        wrapped = list(map(self.replicas.add_optimizer, optimizers))
        self.replicas.optimizers = wrapped
        inherited: Any = DDPStrategy.optimizers
        inherited.fset(self, list(wrapped))

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Passes in the block send nothing."""
        assert self.model is not None
        with self.replicas.no_sync(self.model):
            yield

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        """Exchange even if `GradScaler` skips this rank's step."""
        with optimizer.exchanging():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def on_validation_end(self) -> None:
        """Give each rank its own model back."""
        self.replicas.mean.release()

    def on_train_end(self) -> None:
        """Leave every rank with the mean of the models."""
        mean = self.replicas.mean
        mean.keep()
        # A callback may have put in other weights, such as each rank's moving average.
        mean.hold("the end of training")
        mean.keep()

    def teardown(self) -> None:
        """Also gives each rank its own model back, if a validation has failed."""
        self.replicas.mean.release()
        self.replicas.stop_watching()
        super().teardown()

    @property
    def _is_alone(self) -> bool:
        """After an exception or a signal, the other ranks may be anywhere, and cannot be met."""
        return self._trainer is not None and self._trainer.interrupted

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Wait for all ranks, unless the run has been interrupted."""
        if not self._is_alone:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """The object of rank `src`, or this rank's own if the run has been interrupted."""
        return obj if self._is_alone else super().broadcast(obj, src)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """That of the mean model, or of this rank's own if the run has been interrupted."""
        if self._is_alone:
            return super().lightning_module_state_dict()
        with self.replicas.mean.held("save_checkpoint"):
            return super().lightning_module_state_dict()

    def _own_state(self) -> OwnState:
        return self.replicas.own_state(getattr(self.precision_plugin, "scaler", None))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Unless it has only weights, also save each rank's own state beside it."""
        if self._is_alone or not checkpoint.get("optimizer_states"):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            sweep(own_states_of(filepath))
            return
        with self._own_state().saving(folder_to_save(filepath), self.replicas.mean) as tag:
            # Lightning has taken the optimizers' states before there was a tag.
            for state in checkpoint["optimizer_states"]:
                state[TAG] = tag
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        """Also removes the ranks' own states."""
        super().remove_checkpoint(filepath)
        sweep(own_states_of(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Also notes where the ranks' own states are."""
        self._loaded = folders_to_load(checkpoint_path)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Give each rank its own state back, model included."""
        super().load_optimizer_state_dict(checkpoint)
        self.replicas.mean.release()
        self._own_state().load(*self._loaded)
        self._callback.note_resumption()


FabricStrategy.register(GossipStrategy)
