"""Programs that bfrun did not start: either they form one job, or `init` refuses."""

import json
import sys
import textwrap

import pytest
from bfrun_harness import BFRUN, TIMEOUT, Job, run

PROGRAM = """\
import numpy as np, bluefog.numpy as bf
bf.init()
print(f"{bf.size()} {bf.allreduce(np.ones(1), average=False)[0]}\\n", end="")
"""
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}
TORCHRUN = {"WORLD_SIZE": "4", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
PYTORCH_JOB = {"WORLD_SIZE": "4", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}
LIGHTNING = {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}


def tf_config(**roles):
    cluster = {role: ["127.0.0.1:0"] * count for role, count in roles.items()}
    return {"TF_CONFIG": json.dumps({"cluster": cluster})}


@pytest.fixture(autouse=True)
def _program(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)


def test_plain_mpirun_makes_one_job(tmp_path):
    mpirun = [BFRUN.with_name("mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    result = run(tmp_path, [sys.executable, "train.py"], launcher=mpirun)
    assert result == (0, "2 2.0\n" * 2, "")


@pytest.mark.thorough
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
        (PYTORCH_JOB, "a launcher for torch.distributed"),
        (LIGHTNING, "a launcher for torch.distributed"),
        ({"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}, "a launcher for torch.distributed"),
        (tf_config(chief=1, worker=3, ps=2), "a launcher for tf.distribute"),
    ],
)
def test_other_launchers_are_known_by_their_variables(tmp_path, env, launcher):
    env = env | {"TMPDIR": str(tmp_path)}  # Open MPI leaves a folder there after an exception.
    code, out, err = run(tmp_path, ["train.py"], launcher=[sys.executable], env=env)
    assert (code, out) == (1, "")
    assert f"RuntimeError: {launcher} started 4 processes" in err
    assert "Run `bfrun -np 4 python train.py`" in err


def test_bfrun_in_every_pod_is_refused(tmp_path):
    code, _, err = run(tmp_path, ["-np", "2", "true"], env=PYTORCH_JOB)
    assert (code, "another launcher has started 4 copies of bfrun" in err) == (2, True), err
    assert run(tmp_path, ["-np", "2", "-H", "localhost:2", "true"], env=PYTORCH_JOB)[0] == 0


@pytest.mark.thorough
def test_a_process_group_of_the_programs_own_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nfrom torch.testing._internal.distributed.fake_pg import FakeStore\n"
        "torch.distributed.init_process_group('fake', rank=1, world_size=4, store=FakeStore())\n"
        + PROGRAM
    )
    code, _, err = run(tmp_path, ["train.py"], launcher=[sys.executable])
    assert (code, "RuntimeError: torch.distributed has 4 processes" in err) == (1, True), err


def test_even_the_first_pod_of_an_indexed_job_is_refused(tmp_path):
    env = {"JOB_COMPLETION_INDEX": "0"}
    code, out, err = run(tmp_path, ["train.py"], launcher=[sys.executable], env=env)
    assert (code, out) == (1, "")
    assert "RuntimeError: Kubernetes started the pods of an indexed Job" in err
    assert "Run `bfrun -np N python train.py` once" in err


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "top", "inside"),
    [("fork", "", "bf.init()"), ("spawn", "", "bf.init()"), ("spawn", "bf.init()", "")],
)
def test_torch_spawn_is_refused_for_more_than_one_process(tmp_path, method, top, inside):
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
    assert "Run `bfrun -np N python train.py 'a b'`" in err


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # A batch script.
        SRUN | {"SLURM_PTY_PORT": "1"},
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
