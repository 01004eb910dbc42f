"""Refuses launchers that start several processes, but do not say enough to connect them.

Each process would otherwise be a job of one rank, and train alone without any sign of it.
"""

import json
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from bluefog._process.launch import (
    is_typed_under_srun,
    is_under_bfrun,
    is_under_mpi,
    is_under_torchrun,
    process_group,
    spawn_index,
)

_SET_VARIABLES = "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each"
_SRUN = "SLURM_STEP_NUM_TASKS"
#: By the variable that counts its processes: a launcher, and what to do other than using bfrun.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": (
        "the mpirun of another Open MPI",
        "Name its installation in BLUEFOG_MPI_PREFIX",
    ),
    "PMI_SIZE": ("the mpiexec of another MPI", _SET_VARIABLES),
    "MV2_COMM_WORLD_SIZE": ("MVAPICH's launcher", _SET_VARIABLES),
    _SRUN: ("srun", "Use `srun --mpi=none`, and leave WORLD_SIZE unset"),
    "WORLD_SIZE": ("a launcher that sets no RANK", "Call bf.init() after init_process_group()"),
}


def refuse_lone_process(environment: Mapping[str, str]) -> None:
    """For a job of one rank. Raise `RuntimeError` if the launcher has started more processes."""
    refuse_torch_spawn()
    is_under_mpirun = "OMPI_COMM_WORLD_SIZE" in environment and is_under_mpi(environment)
    if is_under_bfrun(environment) or is_under_mpirun:
        # It has the last word, so that `bfrun -np 1` makes a job of one anywhere.
        return _refuse_any(["OMPI_COMM_WORLD_SIZE"], environment)
    if torch := process_group():
        count = torch.get_world_size()
        _refuse(f"torch.distributed has {count} processes", "Call bf.init() only after it", count)
    if is_under_torchrun(environment):
        return
    # Slurm gives PMI to its tasks too.
    is_task = environment.get("PMI_SIZE") == environment.get(_SRUN)
    _refuse_any([it for it in _LAUNCHERS if not (it == "PMI_SIZE" and is_task)], environment)
    _refuse_kubernetes(environment)


def refuse_lone_mpi4py(environment: Mapping[str, str]) -> None:
    """bfrun keeps Open MPI from starting without `--mpi`, but mpi4py may use another MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    is_among_others = is_under_bfrun(environment) and environment.get("WORLD_SIZE") != "1"
    if mpi and is_among_others and not is_under_mpi(environment):
        raise RuntimeError(
            "this program uses mpi4py, whose world would have only this rank; start it with "
            "`bfrun --mpi`"
        )


def refuse_torch_spawn() -> None:
    """`spawn` tells a process only its own index. So process 0 may be the only one. If it is not,
    `spawn` ends it when another fails."""
    if spawn_index():
        advice = "Set WORLD_SIZE to nprocs before spawn, and call bf.init() only in its function"
        _refuse("torch.multiprocessing.spawn started several processes", advice)


def _refuse_any(counters: list[str], environment: Mapping[str, str]) -> None:
    for counter in counters:
        count, (launcher, advice) = environment.get(counter, ""), _LAUNCHERS[counter]
        if count.isdecimal() and int(count) > 1 and _is_confirmed(counter, environment):
            _refuse(f"{launcher} started {count} processes ({counter}={count})", advice, count)


def _is_confirmed(counter: str, environment: Mapping[str, str]) -> bool:
    if counter == _SRUN:
        return "SLURM_PROCID" in environment and not is_typed_under_srun(environment)
    # A program may use the name WORLD_SIZE for ends of its own.
    witnesses = {"LOCAL_RANK", "NODE_RANK", "MASTER_ADDR"}
    return counter != "WORLD_SIZE" or not witnesses.isdisjoint(environment)


def _refuse_kubernetes(environment: Mapping[str, str]) -> None:
    if environment.get("WORLD_SIZE") == "1":
        return
    count = 0
    with suppress(KeyError, TypeError, ValueError):
        cluster = json.loads(environment["TF_CONFIG"])["cluster"]
        count = sum(len(cluster[role]) for role in ("chief", "master", "worker") if role in cluster)
    if count > 1:
        cause = f"a launcher for tf.distribute started {count} processes (TF_CONFIG)"
        _refuse(cause, _SET_VARIABLES, count)
    # An indexed Job does not tell its pods how many they are.
    if index := environment.get("JOB_COMPLETION_INDEX"):
        cause = f"Kubernetes started the pods of an indexed Job (JOB_COMPLETION_INDEX={index})"
        _refuse(cause, "Set WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each")


def _refuse(cause: str, advice: str, count: object = "N") -> NoReturn:
    # In a spawned child, only `sys.argv` has the parent's arguments.
    is_spawned = any("from multiprocessing." in argument for argument in sys.orig_argv)
    arguments = sys.argv if is_spawned else sys.orig_argv[1:]
    command = shlex.join(["bfrun", "-np", str(count), "python", *arguments])
    raise RuntimeError(
        f"{cause}, but they cannot find one another, so each would be a job of one rank. {advice}, "
        f"or run `{command}` once instead. If you do want separate jobs, start each as "
        "`bfrun -np 1 -H localhost python ...`."
    )
