"""The strategy for Fabric, where the program has its own loop."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from lightning.fabric.strategies.ddp import DDPStrategy
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from bluefog._trainers.mean import Mean
from bluefog._trainers.optimizer import TrainerOptimizer
from bluefog._trainers.own_state import OwnState
from bluefog._trainers.private_api import control_backward_sync
from bluefog._trainers.replicas import Replicas
from bluefog._trainers.tensors import shared, tensors_of
from bluefog.lightning._parallel import GossipInPlaceOfDdp, folder_to_save, folders_to_load

T = TypeVar("T")


def _among(state: object, kind: type[T]) -> list[T]:
    values = state.values() if isinstance(state, Mapping) else ()
    return [it for it in values if isinstance(it, kind)]


class _Loader:
    """A `DataLoader` that tells the replicas when an iteration begins."""

    def __init__(self, loader: DataLoader[Any], replicas: Replicas) -> None:
        # Fabric's own wrapper shows the program what it finds here.
        vars(self).update(vars(loader))
        self._loader, self._replicas = loader, replicas

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._replicas.begin_loader()
        return iter(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)


class FabricGossipStrategy(GossipInPlaceOfDdp, DDPStrategy):
    """What a `GossipStrategy` becomes when Fabric takes it. It has the same arguments.

    The model becomes the mean of the ranks' when a loader from `setup_dataloaders` begins while it
    is in evaluation mode. Each rank has its own model back at its next training pass. `fabric.save`
    writes the mean, and if it is given an optimizer, also each rank's own state.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        control_backward_sync(self, self)

    def setup_environment(self) -> None:
        """Start torch's process group, for logging and metrics, and join the gossip job."""
        super().setup_environment()
        self._join_job()

    def setup_module(self, module: nn.Module) -> Any:
        """Give all ranks rank 0's model. It is not wrapped in DDP."""
        self.replicas.add_model(module)
        self.replicas.watch(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Wrap it in a `GossipOptimizer`."""
        return self.replicas.add_optimizer(optimizer)

    def process_dataloader(self, dataloader: DataLoader[Any]) -> Any:
        """Have the loader take the mean of the models, if it begins in evaluation mode."""
        return _Loader(dataloader, self.replicas)

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        """Passes through this module send nothing in the block."""
        return self.replicas.no_sync(module) if enabled else nullcontext()

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """Exchange even if `GradScaler` skips this rank's step."""
        with optimizer.exchanging():
            return super().optimizer_step(optimizer, **kwargs)

    def _own_state(self, state: object) -> OwnState | None:
        if not (optimizers := _among(state, TrainerOptimizer)):
            return None
        models = _among(state, nn.Module)
        return OwnState(models, optimizers, getattr(self.precision, "scaler", None))

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Save the mean models, and with an optimizer also each rank's own state."""
        own, mean = self._own_state(state), self.replicas.mean
        # These may include a model that was never set up, such as a moving average.
        models = _among(state, nn.Module)
        saved = Mean(lambda: shared(tensors_of(models), models))
        own_states = own.saving(folder_to_save(path), mean) if own else nullcontext()
        with own_states, mean.held("fabric.save"), saved.held("fabric.save"):
            super().save_checkpoint(path, state, *args, **kwargs)

    def load_checkpoint(
        self, path: Any, state: Any = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """With an optimizer, give each rank its own state back."""
        if state:
            self.replicas.mean.release()
        rest = super().load_checkpoint(path, state, *args, **kwargs)
        if own := self._own_state(state):
            own.load(*folders_to_load(path))
        return rest
