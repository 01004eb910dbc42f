"""Reads this process's rank from the launcher that started it, unless `bfrun` or `mpirun` did.

torchrun, `srun` and the like tell a process its rank, the job's size and one address, but do not
connect the processes. `rendezvous.py` does that, with what is found here.
"""

import ipaddress
import os
import re
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType

from bluefog._process.libmpi import has_open_mpi

#: Under `srun` with no MASTER_PORT, a step takes one of these ports. They lie below those that
#: Linux gives to outgoing connections, and below torch's usual 29500.
SLURM_PORTS = range(20000, 29000)


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    #: The name or address of rank 0's host. It is empty if only torch's process group knows.
    master: str
    port: int
    #: Tells this job from the user's others on this host. It is the same on all ranks.
    job: str
    is_on_one_host: bool


def process_group() -> ModuleType | None:
    """`torch.distributed`, if the program has initialized it for several processes."""
    torch = sys.modules.get("torch.distributed")
    is_in_use = torch and torch.is_available() and torch.is_initialized()
    return torch if torch and is_in_use and torch.get_world_size() > 1 else None


def spawn_index() -> int | None:
    """The index that `torch.multiprocessing.spawn` has given this process. It sets no variable."""
    module = sys.modules.get("multiprocessing")
    process = module and module.current_process()
    if (
        getattr(getattr(process, "_target", None), "__module__", "")
        != "torch.multiprocessing.spawn"
    ):
        return None
    return int(getattr(process, "_args", (None, 0))[1])


def is_under_bfrun(environment: Mapping[str, str]) -> bool:
    return bool(environment.get("BLUEFOG_CONTROL"))


def is_under_torchrun(environment: Mapping[str, str]) -> bool:
    """If `mpirun` or `srun` has started torchrun, their variables describe torchrun, not us."""
    return "TORCHELASTIC_RUN_ID" in environment and not is_under_bfrun(environment)


def is_under_mpi(environment: Mapping[str, str]) -> bool:
    if is_under_bfrun(environment):
        return "PMIX_RANK" in environment
    if is_under_torchrun(environment):
        return False
    if "OMPI_COMM_WORLD_SIZE" in environment:
        return True
    if "PMIX_RANK" in environment and "SLURM_PROCID" in environment:
        # Some clusters' `srun` always offers PMIx. A user who sets a secret wants it to be used.
        return not environment.get("BLUEFOG_SECRET", "").strip() and has_open_mpi()
    return "PMIX_RANK" in environment


def is_typed_under_srun(environment: Mapping[str, str]) -> bool:
    """Whether this is in the shell of `srun --pty`, whose other tasks do not run it. An `srun`
    that is typed there passes the variable on, but its tasks have no terminal."""
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return "SLURM_PTY_PORT" in environment
    return False


def loopback_of(host: str) -> str | None:
    """Its address, if it means this machine wherever it is used."""
    with suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        return str(address) if address.is_loopback else None
    return None


def _number(
    environment: Mapping[str, str], name: str, least: int = 0, most: int = 2**20
) -> int | None:
    if not (text := environment.get(name, "").strip()):
        return None
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ValueError(f"{name} is {text!r}, but must be a whole number from {least} to {most}")
    return int(text)


def _tasks(environment: Mapping[str, str]) -> int:
    """How many ranks `srun` has started, if it has started this one."""
    if "SLURM_PROCID" not in environment or is_under_torchrun(environment):
        return 1
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS") or 1
    # The tasks of MPICH's `mpiexec` are its daemons, which start the ranks.
    are_daemons = _number(environment, "PMI_SIZE") not in (None, tasks)
    return 1 if are_daemons or is_typed_under_srun(environment) else tasks


def _place(environment: Mapping[str, str]) -> tuple[int | None, int]:
    """The rank, if anything says it, and the job's size."""
    if torch := process_group():
        return torch.get_rank(), torch.get_world_size()
    tasks = _tasks(environment)
    size = _number(environment, "WORLD_SIZE", 1) or tasks
    if size == 1:
        return 0, 1
    rank = _number(environment, "RANK", most=size - 1)
    if size == tasks:
        if (
            task := _number(environment, "SLURM_PROCID", most=size - 1)
        ) != rank and rank is not None:
            raise ValueError(f"RANK is {rank} in srun's task {task}; leave RANK unset under srun")
        return task, size
    if rank is not None:
        return rank, size
    if (index := spawn_index()) is not None:
        if index >= size:
            raise ValueError(f"WORLD_SIZE is {size}, but spawn has started more processes")
        return index, size
    return _number(environment, "JOB_COMPLETION_INDEX", most=size - 1), size


def find_launch(environment: Mapping[str, str]) -> Launch | None:
    """None under bfrun or MPI, for a process that is alone, and if no variable gives the rank."""
    if is_under_bfrun(environment) or is_under_mpi(environment):
        return None
    rank, size = _place(environment)
    if size == 1 or rank is None:
        return None
    master = environment.get("MASTER_ADDR", "").strip().strip("[]")
    port = _number(environment, "MASTER_PORT", 1, 65535) or 0
    job = f"port {port} {environment.get('TORCHELASTIC_RUN_ID', '')}".strip()
    is_on_one_host = _number(environment, "LOCAL_WORLD_SIZE") == size or bool(loopback_of(master))
    if size == _tasks(environment):
        job = f"slurm {environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
        # The first of a list such as "gpu[07-09,12],cpu1".
        nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", environment.get("SLURM_STEP_NODELIST", ""))
        master = master or nodes.partition(",")[0]
        port = port or SLURM_PORTS[zlib.crc32(job.encode()) % len(SLURM_PORTS)]
        is_on_one_host = environment.get("SLURM_STEP_NUM_NODES") == "1"
    elif not (master and port):
        if process_group():
            master, is_on_one_host = "", False
        elif spawn_index() is not None and not master:
            job, is_on_one_host = f"spawn {os.getppid()}", True
        else:
            raise ValueError(
                f"this is rank {rank} of {size}, but {'MASTER_PORT' if master else 'MASTER_ADDR'} "
                "is not set; give all ranks the host of rank 0 in MASTER_ADDR, and a free port of "
                "that host in MASTER_PORT"
            )
    return Launch(rank, size, master, port, job, is_on_one_host)
