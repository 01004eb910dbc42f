"""Programs that bfrun did not start: either they form one job, or `init` refuses."""

import sys

import pytest
from bfrun_harness import BFRUN, run

PROGRAM = """\
import numpy as np, bluefog.numpy as bf
bf.init()
print(f"{bf.size()} {bf.allreduce(np.ones(1), average=False)[0]}\\n", end="")
"""
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}
TORCHRUN = {"WORLD_SIZE": "4", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture(autouse=True)
def _program(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)


def test_plain_mpirun_makes_one_job(tmp_path):
    mpirun = [BFRUN.with_name("mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    result = run(tmp_path, [sys.executable, "train.py"], launcher=mpirun)
    assert result == (0, "2 2.0\n" * 2, "")


def test_torchrun_is_refused_with_the_right_command(tmp_path):
    torchrun = [BFRUN.with_name("torchrun"), "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--log-dir=logs"]
    env = {"TMPDIR": str(tmp_path)}  # torch leaves folders there.
    code, out, err = run(tmp_path, ["train.py", "a b"], launcher=torchrun, env=env)
    assert (code, out) == (1, "")
    assert (
        "RuntimeError: torchrun started 2 processes (WORLD_SIZE=2), but Open MPI cannot connect "
        "them, so each would be a job of one rank. Run `bfrun -np 2 python train.py 'a b'` in "
        "place of torchrun. If you do want separate jobs, start each as "
        "`bfrun -np 1 -H localhost python ...`."
    ) in err


@pytest.mark.parametrize(
    ("env", "launcher"),
    [
        ({"PMI_SIZE": "4", "PMI_RANK": "1"}, "the mpiexec of another MPI"),
        (SRUN, "srun without PMIx"),
        (SRUN | {"PMI_SIZE": "4", "PMI_RANK": "0"}, "srun without PMIx"),
        # Open MPI finds no server behind these variables, and carries on alone.
        (SRUN | {"PMIX_RANK": "0"}, "srun with an unusable PMIx"),
        (MPIRUN, "the mpirun of another Open MPI"),
        (SRUN | TORCHRUN | {"PMIX_RANK": "0"}, "torchrun"),
    ],
)
def test_other_launchers_are_known_by_their_variables(tmp_path, env, launcher):
    env = env | {"TMPDIR": str(tmp_path)}  # Open MPI leaves a folder there after an exception.
    code, out, err = run(tmp_path, ["train.py"], launcher=[sys.executable], env=env)
    assert (code, out) == (1, "")
    assert f"RuntimeError: {launcher} started 4 processes" in err
    assert "Run `bfrun -np 4 python train.py`" in err


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # A batch script.
        SRUN | {"SLURM_PTY_PORT": "1"},
        {"WORLD_SIZE": "1", "LOCAL_RANK": "0"},
    ],
)
def test_a_lone_process_is_a_job_of_one(tmp_path, env):
    assert run(tmp_path, ["train.py"], launcher=[sys.executable], env=env) == (0, "1 1.0\n", "")


def test_separate_jobs_can_be_asked_for_and_know_every_variable(tmp_path):
    arguments = ["-np", "1", "-H", "localhost", sys.executable, "-Werror", "train.py"]
    assert run(tmp_path, arguments, env=SRUN) == (0, "1 1.0\n", "")
