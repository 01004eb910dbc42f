"""`Accelerator`, which wraps the optimizer where Accelerate's own wraps the model in DDP."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import accelerate
import torch
from accelerate.data_loader import get_sampler, prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DDPCommunicationHookType, parse_flag_from_env
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

import bluefog.torch as bf
from bluefog._trainers.job import WAITING, check_ranks
from bluefog._trainers.optimizer import Options
from bluefog._trainers.own_state import sweep
from bluefog._trainers.private_api import step_despite_overflow
from bluefog._trainers.replicas import Replicas
from bluefog.accelerate._elastic import ElasticAccelerator, start_state
from bluefog.accelerate._streams import dispatch_unless, share_evenly

#: The folder of the ranks' own states, inside a checkpoint.
OWN_STATES = "gossip"
#: Arguments that choose another kind of parallelism, each with the variable that does the same.
_OTHER_PARALLELISM = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "torch_tp_plugin": "ACCELERATE_USE_PARALLELISM_CONFIG",
}


def refuse_other_parallelism(setting: str) -> NoReturn:
    raise ValueError(
        f"gossip takes the place of DDP alone, and cannot run with {setting}; remove that, or to "
        "gossip between sharded replicas use GossipOptimizer in a loop of your own"
    )


def has_no_gpu() -> bool:
    """Accelerate then takes each process to be alone, unless it is told to use the CPU."""
    return not torch.accelerator.is_available()


class Accelerator(ElasticAccelerator):
    """`accelerate.Accelerator`, with gossip in the place of DDP.

    `prepare` leaves the model unwrapped, and makes a `GossipOptimizer` of the optimizer. The model
    becomes the mean of the ranks' when a prepared loader begins while it is in evaluation mode, and
    in `wait_for_everyone`. Each rank has its own model back at its next training pass. Every rank
    calls `save_model` and `save_state`, which write the mean.

    It outlives a lost rank, in a loop of `bf.steps` with an `ElasticSampler`.

    Args:
        *args: As for `accelerate.Accelerator`.
        **kwargs: The same, and `algorithm`, `topology`, `compression`, `drift_correction` and
            `num_steps_per_communication`, as for `GossipOptimizer`.

    Raises:
        ValueError: With DeepSpeed, FSDP, Megatron-LM, tensor parallelism or a hook of DDP.
    """

    dataloader_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.replicas = Replicas(Options.take_from(kwargs), meets_to_save=True)
        given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments
        for name, variable in _OTHER_PARALLELISM.items():
            if given.get(name) is not None or parse_flag_from_env(variable):
                refuse_other_parallelism(variable if given.get(name) is None else name)
        bf.init()
        if (bf.size() > 1 or bf.is_elastic()) and has_no_gpu():
            given["cpu"] = True
        if bf.is_elastic():
            start_state(given.get("cpu") or parse_flag_from_env("ACCELERATE_USE_CPU"))
            # A newcomer gets what the members got here.
            self._founders = len(bf.allgather_object(None))
        super().__init__(**given)
        if not self._founders:
            advice = "on a CPU, pass cpu=True to any PartialState or Accelerator made earlier"
            check_ranks("Accelerate", self.process_index, self.num_processes, advice)
        if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
            raise ValueError("there is no DDP to take comm_hook; pass compression= instead")
        self._shares_streams = self.dispatch_batches is None and self.num_processes > 1
        if self._shares_streams:
            self.dataloader_config = replace(self.dataloader_config, dispatch_batches=False)
        self._folder: Path | None = None
        self._tag: str | None = None
        self.register_save_state_pre_hook(self._save_own_state)
        self.register_load_state_pre_hook(self._note_folder)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Place the model, and give all ranks rank 0's. It is not wrapped in DDP."""
        prepared: nn.Module = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            self.replicas.add_model(model)
            self.replicas.watch(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """Wrap the optimizer in a `GossipOptimizer`, and that in Accelerate's own wrapper."""
        plain = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        wrapper = self.replicas.add_optimizer(plain)
        if not self.replicas.options.acts_as_ddp:
            # An overflow is then one rank's. It must still exchange, and advance its scheduler.
            step_despite_overflow(wrapper)
        return super().prepare_optimizer(
            optimizer if plain is wrapper else wrapper, device_placement
        )

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: Any = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        """Shard the loader, unless an `ElasticSampler` does that."""
        if isinstance(getattr(data_loader, "begin", None), partial):
            return data_loader
        moves = self.device_placement if device_placement is None else device_placement
        action: Callable[[], None] | None = None
        if isinstance(get_sampler(data_loader), bf.ElasticSampler):
            prepared = self._load_without_group(data_loader, 1, moves)
        elif self._founders:
            prepared = self._shard_among_members(data_loader, moves)
            action = partial(self._begin_among_members, prepared)
        else:
            prepared = super().prepare_data_loader(
                data_loader, device_placement, slice_fn_for_dispatch
            )
            action = self._begin_loader
            if self._shares_streams and isinstance(data_loader.dataset, IterableDataset):
                self._share_stream(prepared, data_loader, moves, slice_fn_for_dispatch)
        return _beginning_with(action, prepared)

    def _share_stream(
        self, prepared: Any, loader: DataLoader[Any], moves: bool, slice_fn: Any
    ) -> None:
        if not self.split_batches:
            share_evenly(prepared, loader)
        # Accelerate dispatches only what it moves to the device.
        if moves:
            dispatched = prepare_data_loader(
                loader,
                self.device,
                split_batches=self.split_batches,
                put_on_device=True,
                slice_fn_for_dispatch=slice_fn,
                non_blocking=self.non_blocking,
            )
            dispatched = _beginning_with(self._begin_loader, dispatched)
            dispatch_unless(self._is_training, prepared, dispatched)

    def _is_training(self) -> bool:
        return bool(self.replicas.optimizers) and not self.replicas.is_evaluating

    def _begin_loader(self) -> None:
        self.replicas.begin_loader()

    def _begin_among_members(self, loader: Any) -> None:
        if self._is_training():
            raise ValueError(
                "in a job that may lose ranks, a loader for training needs "
                "sampler=bf.ElasticSampler(dataset); to evaluate, call model.eval() first"
            )
        self.replicas.begin_loader()
        self._reshard(loader)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Passes through this model send nothing in the block."""
        with self.replicas.no_sync(model):
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: Any = None) -> NoReturn:
        """Refused, since it works on DDP. Call `bf.join()` after the loop instead."""
        raise NotImplementedError(
            "join_uneven_inputs works only with DDP; remove it, and call bf.join() after the loop"
        )

    def wait_for_everyone(self) -> None:
        """Also makes the model the mean until its next training pass, so that any rank can save."""
        self.replicas.meet(WAITING)
        super().wait_for_everyone()

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Save the mean model. Every rank calls this, unless `wait_for_everyone` came before."""
        with self.replicas.mean.held("save_model"):
            super().save_model(model, *args, **kwargs)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """That of the mean model. Every rank calls this, unless `wait_for_everyone` came before."""
        with self.replicas.mean.held("get_state_dict"):
            return super().get_state_dict(model, unwrap)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Save a usual checkpoint with the mean model, and in it each rank's own state. Every rank
        calls this."""
        self._folder = None
        with self.replicas.mean.held("save_state"):
            location = super().save_state(*args, **kwargs)
        if self._folder:
            sweep(self._folder, keep=self._tag)
        return location

    def _save_own_state(self, _: object, __: object, folder: str | os.PathLike[str]) -> None:
        if self.replicas.optimizers:
            self._folder = Path(folder, OWN_STATES)
            self._tag = self.replicas.own_state(self.scaler).save(self._folder, self.replicas.mean)

    def _note_folder(self, _: object, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder, OWN_STATES)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Give each rank its own state back. A checkpoint of DDP loads too."""
        self.replicas.mean.release()
        for optimizer in self.replicas.optimizers:
            optimizer.note_weights(are_own=False)
        super().load_state(*args, **kwargs)
        assert self._folder
        self.replicas.own_state(self.scaler).load(self._folder)

    def free_memory(self, *objects: Any) -> Any:
        """Also forgets the prepared models. One that holds the mean keeps it."""
        self.replicas.mean.keep()
        self.replicas.stop_watching()
        self.replicas = Replicas(self.replicas.options, self.replicas.meets_to_save)
        return super().free_memory(*objects)


def _beginning_with(action: Callable[[], None] | None, loader: Any) -> Any:
    """A prepared loader calls its `begin` at the start of each iteration."""
    vars(loader)["begin"] = partial(_one_after_another, action, loader.begin)
    return loader


def _one_after_another(first: Callable[[], None] | None, second: Callable[[], None]) -> None:
    if first:
        first()
    second()
