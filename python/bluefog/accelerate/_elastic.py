"""An `Accelerator` for a job whose ranks come and go.

torch's process group can neither lose a rank nor take a newcomer, so such a job starts none. The
collectives run on `bf` instead, and the processes are numbered among those that are there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import accelerate
import torch
from accelerate import DistributedType, PartialState
from accelerate.data_loader import BatchSamplerShard, prepare_data_loader
from accelerate.state import AcceleratorState
from accelerate.utils import patch_environment, recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

import bluefog.torch as bf

#: The variables by which Accelerate would find other processes, set as if there were none.
_ALONE = {"local_rank": -1, "world_size": 1, "pmi_size": 1, "ompi_comm_world_size": 1}


def start_state(is_on_cpu: bool) -> None:
    """Set up Accelerate's state of the process, without a process group."""
    device = None if is_on_cpu else torch.accelerator.current_accelerator()
    place = "cpu"
    if device is not None:
        index = bf.local_rank() % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)
        place = f"{device.type}:{index}"
    with patch_environment(**_ALONE, accelerate_torch_device=place):
        state = PartialState(cpu=is_on_cpu)
    # The functions of `accelerate.utils` then raise for want of a group, rather than act alone.
    state.distributed_type = DistributedType.MULTI_CPU
    vars(state)["wait_for_everyone"] = bf.barrier
    _renumber(bf.alive_ranks())
    bf.on_rank_lost(_renumber)


def _renumber(ranks: list[int]) -> None:
    state = PartialState()
    index = ranks.index(bf.rank()) if bf.rank() in ranks else len(ranks) - 1
    state.num_processes, state.process_index = len(ranks), index
    # The main process prints, even if the first of its host is gone.
    state.local_process_index = index and bf.local_rank()


def _as_if_of_size(size: int, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    state = PartialState()
    actual, state.num_processes = state.num_processes, size
    try:
        step(*args, **kwargs)
    finally:
        state.num_processes = actual


def _gathered(tensor: Tensor) -> Tensor:
    gathered: Tensor = bf.allgather(torch.atleast_1d(tensor.detach()))
    return gathered


def _reduced(tensor: Tensor, reduction: str) -> Tensor:
    rows = _gathered(tensor[None])
    if reduction == "max":
        return rows.amax(0)
    total = rows.sum(0, dtype=tensor.dtype)
    return total / len(rows) if reduction == "mean" else total


def _padded(tensor: Tensor, dim: int, pad_index: float, pad_first: bool) -> Tensor:
    if not -tensor.dim() <= dim < tensor.dim():
        return tensor
    shape = list(tensor.shape)
    shape[dim] = max(bf.allgather_object(shape[dim])) - shape[dim]
    padding = tensor.new_full(shape, pad_index)
    return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)


def _is_all_tensors(data: object) -> bool:
    try:
        recursively_apply(lambda it: it, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


class ElasticAccelerator(accelerate.Accelerator):
    """In a job of fixed size, each method is Accelerate's own."""

    #: How many ranks the job had when it started. None in a job of fixed size.
    _founders: int | None = None

    @property
    def state(self) -> AcceleratorState:
        """Accelerate's state, whose numbers follow the members."""
        # It is a copy of the process's state, which a change of the members has outdated.
        if self._founders:
            vars(self._state).update(vars(PartialState()))
        return self._state

    @state.setter
    def state(self, state: AcceleratorState) -> None:
        self._state = state

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """It advances once for each rank that the job started with."""
        prepared = super().prepare_scheduler(scheduler)
        if self._founders and prepared is not scheduler:
            # Accelerate advances it once for each process. Ranks hear of a loss at different steps,
            # so by the present number their learning rates would come apart.
            vars(prepared)["step"] = partial(_as_if_of_size, self._founders, prepared.step)
        return prepared

    def _load_without_group(self, loader: DataLoader[Any], processes: int, moves: bool) -> Any:
        return prepare_data_loader(
            loader,
            self.device,
            num_processes=processes,
            process_index=0,
            put_on_device=moves,
            dispatch_batches=False,
            even_batches=self.even_batches,
            non_blocking=self.non_blocking,
        )

    def _shard_among_members(self, loader: DataLoader[Any], moves: bool) -> Any:
        if isinstance(loader.dataset, IterableDataset) or self.split_batches:
            raise ValueError(
                "a job that may lose ranks cannot share out an IterableDataset, or split batches; "
                "use a dataset with a length, or give each rank its own loader, unprepared"
            )
        # For one process Accelerate would leave out the `BatchSamplerShard`.
        prepared = self._load_without_group(loader, 2, moves)
        _take_share(prepared, bf.alive_ranks())
        return prepared

    def _reshard(self, loader: Any) -> None:
        """Collective. All ranks then have the same members, and the same order of the samples."""
        generator = loader.synchronized_generator
        seed = generator and int(torch.randint(2**62, (), generator=generator))
        ranks, seeds = zip(*bf.allgather_object((bf.rank(), seed)), strict=True)
        _take_share(loader, list(ranks))
        if generator:
            generator.manual_seed(seeds[0])

    def gather(self, tensor: Any) -> Any:
        """The tensors of the ranks that are there, joined along their first dimension."""
        if not self._founders:
            return super().gather(tensor)
        return recursively_apply(_gathered, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, without the repeats that fill up the last batches."""
        if not self._founders or (not use_gather_object and _is_all_tensors(input_data)):
            return super().gather_for_metrics(input_data, use_gather_object)
        items = [item for part in bf.allgather_object(input_data) for item in part]
        # The last batches were filled up with repeats.
        is_filled = self.gradient_state.end_of_dataloader and self.gradient_state.remainder > 0
        return items[: self.gradient_state.remainder] if is_filled else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The sum, mean or maximum over the ranks that are there."""
        if not self._founders:
            return super().reduce(tensor, reduction, scale)
        return recursively_apply(_reduced, tensor, reduction, error_on_other_type=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
    ) -> Any:
        """Pad to the largest size among the ranks that are there."""
        if not self._founders:
            return super().pad_across_processes(tensor, dim, pad_index, pad_first)
        arguments = dim, pad_index, pad_first
        return recursively_apply(_padded, tensor, *arguments, error_on_other_type=True)


def _take_share(loader: Any, ranks: list[int]) -> None:
    is_batched = isinstance(loader.sampler, BatchSamplerShard)
    shard = loader.sampler if is_batched else loader.batch_sampler
    # A newcomer that has not been admitted gets the members' list.
    index = ranks.index(bf.rank()) if bf.rank() in ranks else 0
    shard.num_processes, shard.process_index = len(ranks), index
