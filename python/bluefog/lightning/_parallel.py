"""What the strategies for Lightning's Trainer and for Fabric have in common."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

import bluefog.torch as bf
from bluefog._trainers.job import check_ranks, refuse_elastic_job
from bluefog._trainers.optimizer import Options
from bluefog._trainers.replicas import Replicas

#: Arguments of `DDPStrategy` that ask for something that would not happen.
_OF_DDP = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")


class _Launched(TorchElasticEnvironment):
    """Under bfrun or torchrun. They have counted the ranks, so `devices` and `num_nodes` need not,
    and hosts may have different numbers of them."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def own_states_of(checkpoint: str | os.PathLike[str]) -> Path:
    """The folder of the ranks' own states."""
    return Path(f"{checkpoint}.gossip")


def folders_to_load(checkpoint: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The checkpoint may be a link, as with `save_last="link"`."""
    return own_states_of(os.path.realpath(checkpoint)), own_states_of(checkpoint)


def folder_to_save(checkpoint: str | os.PathLike[str]) -> Path:
    if "://" in str(checkpoint):
        raise ValueError(
            f"the ranks' own states need a folder that all hosts share, which {checkpoint} is not; "
            "save to such a folder, or save only the weights"
        )
    return own_states_of(checkpoint)


class GossipInPlaceOfDdp:
    """Comes before either `DDPStrategy` among a class's bases."""

    parallel_devices: Any
    local_rank: Any
    global_rank: Any
    world_size: Any

    def __init__(self, **kwargs: Any) -> None:
        self.replicas = Replicas(Options.take_from(kwargs))
        for name in _OF_DDP:
            if kwargs.get(name) is not None:
                raise ValueError(f"there is no DDP to take {name}; see algorithm= and compression=")
        if kwargs.get("start_method", "popen") != "popen":
            raise ValueError("GossipStrategy forks no ranks; start them with bfrun or torchrun")
        if _Launched.detect():
            # Before Lightning waits for torch's process group, which a newcomer could never join.
            bf.init()
            refuse_elastic_job("Lightning")
            kwargs.setdefault("cluster_environment", _Launched())
        super().__init__(**kwargs)

    @property
    def root_device(self) -> torch.device:
        """This rank's device."""
        devices: list[torch.device] = self.parallel_devices
        if (index := int(self.local_rank)) < len(devices):
            return devices[index]
        # A launcher may show each rank only its own GPU.
        if devices[0].type == "cpu" or torch.accelerator.device_count() == 1:
            return devices[0]
        raise ValueError(
            f"this is rank {self.local_rank} of its host, but Lightning was given {len(devices)} "
            "devices; leave out `devices`, or start fewer ranks"
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """How the data are sharded."""
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _join_job(self) -> None:
        """Once torch's process group exists. If Lightning has started the ranks, only that group
        tells them apart."""
        bf.init()
        refuse_elastic_job("Lightning")
        advice = "start the program with bfrun or torchrun, or leave bf.init() to the strategy"
        check_ranks("Lightning", self.global_rank, self.world_size, advice)
