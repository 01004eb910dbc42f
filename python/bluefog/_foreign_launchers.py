"""Refuses launchers that start n processes without introducing them to Open MPI.

Each process would otherwise be a job of one rank, and train alone without any sign of it.
"""

import shlex
import sys
from collections.abc import Mapping
from typing import NamedTuple


class _Launcher(NamedTuple):
    #: The variable that counts its processes, and one that confirms it.
    counter: str
    witness: str
    name: str
    advice: str


_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    "the mpirun of another Open MPI",
    "in place of it, or name its installation in BLUEFOG_MPI_PREFIX",
)
_TORCHRUN = _Launcher("WORLD_SIZE", "LOCAL_RANK", "torchrun", "in place of torchrun")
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
    """Raise `RuntimeError` with the right command, if this process is one of n such jobs.

    Call it before joining, and again with the job's `size`. Open MPI learns of the other ranks
    through PMIx, and only joining shows whether it can use the launcher's.
    """
    if _OPEN_MPI.counter in environment:
        suspects = [_OPEN_MPI] if size == 1 else []
    elif "PMIX_RANK" not in environment:
        suspects = [_TORCHRUN, _SRUN, *_OTHERS]
    elif "TORCHELASTIC_RUN_ID" in environment:
        suspects = [_TORCHRUN]  # Under srun, all its processes would claim the rank of one task.
    else:
        srun = _SRUN._replace(name="srun with an unusable PMIx", advice="without srun")
        suspects = [srun, *_OTHERS] if size == 1 else []
    for counter, witness, launcher, advice in suspects:
        count = environment.get(counter, "")
        # With `srun --pty`, only one task has the terminal at which this program was typed.
        is_typed = counter == _SRUN.counter and "SLURM_PTY_PORT" in environment
        if count.isdecimal() and int(count) > 1 and witness in environment and not is_typed:
            command = shlex.join(["bfrun", "-np", count, "python", *_arguments()])
            raise RuntimeError(
                f"{launcher} started {count} processes ({counter}={count}), but Open MPI cannot "
                f"connect them, so each would be a job of one rank. Run `{command}` {advice}. If "
                "you do want separate jobs, start each as `bfrun -np 1 -H localhost python ...`."
            )


def _arguments() -> list[str]:
    arguments = sys.orig_argv[1:]
    return arguments[1:] if arguments[:1] == ["-u"] else arguments  # torchrun adds it.
