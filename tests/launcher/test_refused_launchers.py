"""Launchers whose processes cannot find one another: `init` refuses, rather than train alone."""

import json
import sys
import textwrap

import pytest
from bfrun_harness import TIMEOUT, Job, run

PROGRAM = """\
import numpy as np, bluefog.numpy as bf
bf.init()
print(f"{bf.size()} {bf.allreduce(np.ones(1), average=False)[0]}\\n", end="")
"""
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}
PYTORCH_JOB = {"WORLD_SIZE": "4", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
LIGHTNING = {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}


def tf_config(**roles):
    cluster = {role: ["127.0.0.1:0"] * count for role, count in roles.items()}
    return {"TF_CONFIG": json.dumps({"cluster": cluster})}


@pytest.fixture(autouse=True)
def _program(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)


@pytest.mark.parametrize(
    ("env", "launcher"),
    [
        ({"PMI_SIZE": "4", "PMI_RANK": "1"}, "the mpiexec of another MPI"),
        # Open MPI finds no server behind these variables, and carries on alone.
        (SRUN | {"PMIX_RANK": "0"}, "srun"),
        (SRUN | {"WORLD_SIZE": "1"}, "srun"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "4"}, "the mpiexec of another MPI"),
        (MPIRUN, "the mpirun of another Open MPI"),
        (LIGHTNING, "a launcher that sets no RANK"),
        ({"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}, "a launcher that sets no RANK"),
        (tf_config(chief=1, worker=3, ps=2), "a launcher for tf.distribute"),
    ],
)
def test_other_launchers_are_known_by_their_variables(tmp_path, env, launcher):
    env = env | {"TMPDIR": str(tmp_path)}  # Open MPI leaves a folder there after an exception.
    code, out, err = run(tmp_path, ["train.py"], launcher=[sys.executable], env=env)
    assert (code, out) == (1, "")
    assert f"RuntimeError: {launcher} started 4 processes" in err
    assert "or run `bfrun -np 4 python train.py`" in err


def test_bfrun_in_every_pod_is_refused(tmp_path):
    code, _, err = run(tmp_path, ["-np", "2", "true"], env=PYTORCH_JOB)
    assert (code, "another launcher has started 4 copies of bfrun" in err) == (2, True), err
    assert run(tmp_path, ["-np", "2", "-H", "localhost:2", "true"], env=PYTORCH_JOB)[0] == 0


def test_even_the_first_pod_of_an_indexed_job_of_unknown_size_is_refused(tmp_path):
    env = {"JOB_COMPLETION_INDEX": "0"}
    code, out, err = run(tmp_path, ["train.py"], launcher=[sys.executable], env=env)
    assert (code, out) == (1, "")
    assert "RuntimeError: Kubernetes started the pods of an indexed Job" in err
    assert "or run `bfrun -np N python train.py` once" in err


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "top", "inside"),
    [("fork", "", "bf.init()"), ("spawn", "", "bf.init()"), ("spawn", "bf.init()", "")],
)
def test_torch_spawn_of_several_processes_is_refused_without_their_number(
    tmp_path, method, top, inside
):
    program = f"""
        import torch.multiprocessing as mp, bluefog.numpy as bf
        {top}
        def train(index, count):
            {inside}
            print(index, "of", count, "has size", bf.size(), flush=True)
        if __name__ == "__main__":
            for count in 1, 2:
                mp.start_processes(train, (count,), count, start_method="{method}")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    env = {"TMPDIR": str(tmp_path)}  # torch leaves its error files there.
    with Job(tmp_path, ["train.py", "a b"], launcher=[sys.executable], env=env) as job:
        out, err = map(bytes.decode, job.process.communicate(timeout=TIMEOUT))
    assert job.process.returncode == 1
    assert out.startswith("0 of 1 has size 1\n")
    assert "1 of 2" not in out
    assert "RuntimeError: torch.multiprocessing.spawn started several processes" in err
    assert "or run `bfrun -np N python train.py 'a b'`" in err


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # A batch script.
        SRUN | {"PMIX_RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "alone"},
        {"WORLD_SIZE": "1", "LOCAL_RANK": "0"},
        {"WORLD_SIZE": "1", "JOB_COMPLETION_INDEX": "0"},
        tf_config(worker=1),
        {"TF_CONFIG": "{}"},
    ],
)
def test_a_lone_process_is_a_job_of_one(tmp_path, env):
    assert run(tmp_path, ["train.py"], launcher=[sys.executable], env=env) == (0, "1 1.0\n", "")


def test_separate_jobs_can_be_asked_for_and_know_every_variable(tmp_path):
    arguments = ["-np", "1", "-H", "localhost", sys.executable, "-Werror", "train.py"]
    assert run(tmp_path, arguments, env=SRUN | PYTORCH_JOB | {"JOB_COMPLETION_INDEX": "1"}) == (
        0,
        "1 1.0\n",
        "",
    )


def test_only_a_process_with_a_terminal_was_typed_in_an_interactive_step(tmp_path):
    env = SRUN | {"SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_NODES": "1", "BLUEFOG_TIMEOUT": "0.1"}
    env["SLURM_JOB_ID"] = str(tmp_path)
    typed = ["-c", f"import pty; pty.spawn([{sys.executable!r}, 'train.py'])"]
    assert run(tmp_path, typed, launcher=[sys.executable], env=env)[1] == "1 1.0\r\n"
    assert (
        "ranks 1, 2, 3 never" in run(tmp_path, ["train.py"], launcher=[sys.executable], env=env)[2]
    )
