"""Refuses launchers that start n processes without introducing them to Open MPI.

Each process would otherwise be a job of one rank, and train alone without any sign of it.
"""

import shlex
import sys
from collections.abc import Mapping

#: Open MPI learns of the other ranks through PMIx.
_INTRODUCED = ("OMPI_COMM_WORLD_SIZE", "PMIX_RANK")
#: The variable that counts a launcher's processes, one that confirms it, its name, and advice.
_LAUNCHERS = (
    ("WORLD_SIZE", "LOCAL_RANK", "torchrun", "in place of torchrun"),
    (
        "SLURM_STEP_NUM_TASKS",
        "SLURM_PROCID",
        "srun without PMIx",
        "without srun, or use `srun --mpi=pmix`",
    ),
    ("PMI_SIZE", "PMI_RANK", "the mpiexec of another MPI", "in place of that mpiexec"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MVAPICH's launcher", "in place of it"),
)


def refuse_foreign_launcher(environment: Mapping[str, str]) -> None:
    """Raise `RuntimeError` with the right command, if this process is one of n such jobs."""
    if any(name in environment for name in _INTRODUCED):
        return
    for counter, witness, launcher, advice in _LAUNCHERS:
        count = environment.get(counter, "")
        # With `srun --pty`, only one task has the terminal at which this program was typed.
        is_typed = counter.startswith("SLURM") and "SLURM_PTY_PORT" in environment
        if count.isdecimal() and int(count) > 1 and witness in environment and not is_typed:
            command = shlex.join(["bfrun", "-np", count, "python", *_arguments()])
            raise RuntimeError(
                f"{launcher} started {count} processes ({counter}={count}), but Open MPI cannot "
                f"connect them, so each would be a job of one rank. Run `{command}` {advice}. "
                f"If you do want separate jobs, start each as `bfrun -np 1 -H localhost python ...`."
            )


def _arguments() -> list[str]:
    arguments = sys.orig_argv[1:]
    return arguments[1:] if arguments[:1] == ["-u"] else arguments  # torchrun adds it.
