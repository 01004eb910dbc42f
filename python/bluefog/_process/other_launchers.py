"""Refuses launchers that start n processes without introducing them to Open MPI.

Each process would otherwise be a job of one rank, and train alone without any sign of it.
"""

import json
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, NoReturn


class _Launcher(NamedTuple):
    #: The environment variable that counts its processes, and another that identifies the launcher.
    counter: str
    witness: str
    name: str
    advice: str


_ON_PODS = "once, and name the hosts or pods in -H if there are several"
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    "the mpirun of another Open MPI",
    "in place of it, or name its installation in BLUEFOG_MPI_PREFIX",
)
_TORCHRUN = _Launcher("WORLD_SIZE", "TORCHELASTIC_RUN_ID", "torchrun", "in place of torchrun")
#: Lightning sets no RANK, and Kubeflow's PyTorchJob no LOCAL_RANK.
_LIKE_TORCHRUN = tuple(
    _Launcher("WORLD_SIZE", witness, "a launcher for torch.distributed", _ON_PODS)
    for witness in ("RANK", "LOCAL_RANK", "NODE_RANK", "MASTER_ADDR")
)
_SRUN = _Launcher(
    "SLURM_STEP_NUM_TASKS",
    "SLURM_PROCID",
    "srun without PMIx",
    "without srun, or use `srun --mpi=pmix`",
)
_OTHERS = (
    _Launcher("PMI_SIZE", "PMI_RANK", "the mpiexec of another MPI", "in place of that mpiexec"),
    _Launcher("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MVAPICH's launcher", "in place of it"),
)


def refuse_foreign_launcher(environment: Mapping[str, str], size: int | None = None) -> None:
    """Raise `RuntimeError`, with the command to use, if such a launcher started this process.

    Call it before joining, and again with the job's `size`. Open MPI learns of the other ranks
    through PMIx, and only joining shows whether it can use the launcher's.
    """
    refuse_torch_spawn()
    if _OPEN_MPI.counter in environment:
        _refuse_any([_OPEN_MPI] if size == 1 else [], environment)
    elif "PMIX_RANK" not in environment:
        _refuse_any([_TORCHRUN, _SRUN, *_OTHERS, *_LIKE_TORCHRUN], environment)
        _refuse_kubernetes(environment)
        _refuse_process_group()
    elif _TORCHRUN.witness in environment:
        # Under srun, all its processes would claim the rank of one task.
        _refuse_any([_TORCHRUN], environment)
    elif size == 1:
        srun = _SRUN._replace(name="srun with an unusable PMIx", advice="without srun")
        _refuse_any([srun, *_OTHERS], environment)


def refuse_torch_spawn() -> None:
    """`torch.multiprocessing.spawn` sets no variable, and tells a process only its own index.

    So process 0 may be the only one. If it is not, `spawn` ends it when another fails.
    """
    module = sys.modules.get("multiprocessing")
    process = module and module.current_process()
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) == "torch.multiprocessing.spawn":
        _, index, *_ = getattr(process, "_args", (None, 0))
        if index > 0:
            advice = "with N for nprocs, and call the function directly in place of spawn"
            _refuse("torch.multiprocessing.spawn started several processes", "N", advice)


def _refuse_process_group() -> None:
    """Detect a program that starts its own processes and passes their ranks to torch directly."""
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized() and torch.get_world_size() > 1:
        count = str(torch.get_world_size())
        _refuse(f"torch.distributed has {count} processes", count, "in place of starting them")


def _refuse_any(suspects: list[_Launcher], environment: Mapping[str, str]) -> None:
    for counter, witness, launcher, advice in suspects:
        count = environment.get(counter, "")
        # With `srun --pty`, only one task has the terminal at which this program was typed.
        is_typed = counter == _SRUN.counter and "SLURM_PTY_PORT" in environment
        if count.isdecimal() and int(count) > 1 and witness in environment and not is_typed:
            _refuse(f"{launcher} started {count} processes ({counter}={count})", count, advice)


def _refuse_kubernetes(environment: Mapping[str, str]) -> None:
    count = 0
    with suppress(KeyError, TypeError, ValueError):
        cluster = json.loads(environment["TF_CONFIG"])["cluster"]
        count = sum(len(cluster[role]) for role in ("chief", "master", "worker") if role in cluster)
    if count > 1:
        cause = f"a launcher for tf.distribute started {count} processes (TF_CONFIG)"
        _refuse(cause, str(count), _ON_PODS)
    # An indexed Job does not tell its pods how many they are.
    if (index := environment.get("JOB_COMPLETION_INDEX")) and environment.get("WORLD_SIZE") != "1":
        cause = f"Kubernetes started the pods of an indexed Job (JOB_COMPLETION_INDEX={index})"
        _refuse(cause, "N", _ON_PODS)


def _refuse(cause: str, count: str, advice: str) -> NoReturn:
    command = shlex.join(["bfrun", "-np", count, "python", *_arguments()])
    raise RuntimeError(
        f"{cause}, but Open MPI cannot connect them, so each would be a job of one rank. Run "
        f"`{command}` {advice}. If you do want separate jobs, start each as "
        "`bfrun -np 1 -H localhost python ...`."
    )


def _arguments() -> list[str]:
    arguments = sys.orig_argv[1:]
    if any("from multiprocessing." in argument for argument in arguments):
        return sys.argv  # In a spawned child, only these are the parent's.
    return arguments[1:] if arguments[:1] == ["-u"] else arguments  # torchrun adds it.
