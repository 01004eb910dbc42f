"""`init` and `shutdown`, and the functions that give this process's rank and the job's size."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from bluefog import _native
from bluefog._default_group import (
    as_group,
    close_default_group,
    default_group,
    is_initialized,
    open_default_group,
)
from bluefog._group import Group
from bluefog._process.settings import read_settings
from bluefog.topology._family import Family, family_of, set_family

if TYPE_CHECKING:
    import networkx as nx

__all__ = [
    "init",
    "is_elastic",
    "is_homogeneous",
    "local_rank",
    "local_size",
    "machine_rank",
    "machine_size",
    "nccl_built",
    "rank",
    "shutdown",
    "size",
]


def init(topology_fn: Callable[[int], nx.Graph] | None = None, is_weighted: bool = False) -> None:
    """Join the job that a launcher started; under plain `python`, make a job of one.

    The launcher may be `bfrun`, `torchrun`, `srun` or `mpirun`, or whatever sets RANK, WORLD_SIZE,
    MASTER_ADDR and MASTER_PORT. The call returns when all ranks have made it. For a newcomer to a
    running job, it returns once that job has begun `steps`.

    The environment variables are read here. A repeated call only sets the topology again.

    Args:
        topology_fn: Makes the static graph from the number of ranks. By default `ExponentialGraph`.
            It is called again when the job has grown.
        is_weighted: As for `set_topology`.

    Raises:
        RuntimeError: If a launcher started several processes that cannot find one another; if
            rank 0 refuses this process; if another process, such as this one's parent, has joined
            as this rank; or if `topology_fn` would change the graph while a window exists.
        TimeoutError: If some rank has not come within BLUEFOG_TIMEOUT.
    """
    group = open_default_group()
    graph = None if topology_fn is None else topology_fn(group.size)
    if topology_fn and graph is not None and group.may_grow and not family_of(graph):
        name = getattr(topology_fn, "__name__", "topology_fn")
        set_family(graph, Family(f"{name}(n)", topology_fn))
    if not group.set_topology(graph, is_weighted) and graph is not None:
        raise RuntimeError(
            f"init cannot change the topology while the windows {sorted(group.windows)} exist; "
            "call win_free() first"
        )


def shutdown() -> None:
    """Leave the job, without waiting. A peer that waits for a further call gets `PeerLostError`.

    This is not needed before exit. `init` works again afterwards, if all ranks do the same.
    """
    close_default_group()


def size(group: Group | None = None) -> int:
    """The number of ranks, lost ones included. It grows to cover newcomers, and never shrinks."""
    return as_group(group).size


def rank(group: Group | None = None) -> int:
    """This process's number, from 0: in the job, or in `group`."""
    return as_group(group).rank


def local_size() -> int:
    """The number of ranks on this machine."""
    return len(default_group().local_ranks)


def local_rank() -> int:
    """This process's number on its machine, from 0."""
    group = default_group()
    # A program chooses its GPU by this, so it must not change as ranks come and go.
    if group.members and group.may_grow and not group.settings.nodes_per_machine:
        return group.members.local_rank
    return group.local_ranks.index(group.rank)


def machine_size(group: Group | None = None) -> int:
    """The number of machines."""
    return as_group(group).machines.count


def machine_rank(group: Group | None = None) -> int:
    """This machine's number, from 0, in order of the machines' lowest ranks."""
    return as_group(group).machine


def is_elastic() -> bool:
    """Whether the job goes on when it loses a rank, as under `bfrun --min-np`."""
    return default_group().survives


def is_homogeneous() -> bool:
    """Whether all machines hold the same number of ranks."""
    return default_group().machines.is_homogeneous


def nccl_built() -> bool:
    """Whether CUDA tensors would travel by NCCL, if each rank took the GPU `local_rank()`.

    That needs torch, a NCCL, and a GPU for each rank of this host. It can be asked before `init`.
    """
    if is_initialized():
        settings, job = default_group().settings, default_group().job
        is_refused, ranks = job.has_refused_nccl, job.hosts.count(job.hosts[job.rank])
    else:
        settings, is_refused = read_settings(os.environ), False
        counts = map(os.environ.get, ("OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"))
        ranks = int(next(filter(None, counts), 1))
    if is_refused or settings.ops_on_cpu or (torch := sys.modules.get("torch")) is None:
        return False
    has_nccl = _native.find_nccl(settings.nccl_library or None) is not None
    return has_nccl and torch.cuda.device_count() >= ranks
