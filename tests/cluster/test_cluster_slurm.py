"""bfrun, mpirun and srun under a real Slurm, with ssh out of reach."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from bfrun_harness import BFRUN, PREEMPTED, UNTIDY, python

from cluster.slurm_service import slurm

WHERE = """
    import socket
    import bluefog.numpy as bf
    bf.init()
    places = bf.allgather_object(f"{socket.gethostname()}:{os.getenv('CUDA_VISIBLE_DEVICES')}")
    rank or print(*places, "SLURM_JOB_ID" in os.environ)
"""
SIZE = "import bluefog.numpy as bf; bf.init(); bf.barrier(); bf.rank() or print(bf.size())"


@pytest.fixture(scope="module")
def env(cluster):
    with slurm(cluster) as variables, cluster[1].covered(cluster.folder / "home/.ssh"):
        yield variables


def salloc(flags):
    return ["salloc", "--quiet", *flags.split()]


def test_a_batch_job_takes_its_hosts_and_each_hosts_gpus(run, env, tmp_path):
    (tmp_path / "job").write_text('#!/bin/sh\nexec "$@"\n')
    flags = "--quiet --wait --output=out --nodes=3 --ntasks=4 --gpus=6"
    assert run(python(4, WHERE), wrapper=["sbatch", *flags.split(), "job"], env=env)[0] == 0
    assert (tmp_path / "out").read_text() == "node1:0,1 node1:0,1 node2:0,1 node3:0,1 True\n"


@pytest.mark.parametrize("gpus", ["--gpus-per-task=1", "--gpus=4", "--gpus-per-node=2"])
def test_from_a_login_node_ranks_see_all_the_gpus_of_their_host(run, env, gpus):
    allocation = salloc(f"--nodelist=node[2-3] --ntasks-per-node=2 {gpus}")
    expected = "node2:0,1 node2:0,1 node3:0,1 node3:0,1 True\n"
    assert run(python(4, WHERE), wrapper=allocation, env=env) == (0, expected, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_while_the_allocation_lasts(start, env, number):
    stay = ["sh", "-c", '"$@"; until [ -e checked ]; do sleep 0.05; done', "sh"]
    wrapper = [*salloc("--nodelist=node[2-3] --ntasks=2"), *stay]
    with start(python(2, UNTIDY), wrapper=wrapper, env=env) as job:
        job.wait_for("ready0", "ready1")
        descendants = psutil.Process(job.process.pid).children(recursive=True)
        next(it for it in descendants if it.name() == "bfrun").send_signal(number)
        job.wait_until_clean(but=("salloc", "sh", "sleep"))
        job.mark("checked")
        assert job.finish()[0] == 0


def test_a_signal_to_the_batch_script_lets_ranks_on_every_node_save(start, env, tmp_path):
    (tmp_path / "job").write_text('#!/bin/sh\nexec "$@"\n')
    submit = """
        id=$(sbatch --parsable --output=out --nodes=2 --ntasks=2 job "$@")
        until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.05; done
        scancel --batch --signal=TERM "$id"
        until [ -e asked0 ] && [ -e asked1 ]; do sleep 0.05; done
        touch go
        while squeue --noheader | grep -q .; do sleep 0.05; done
    """
    with start(python(2, PREEMPTED), wrapper=["sh", "-c", submit, "sh"], env=env) as job:
        assert job.finish()[0] == 0
    assert (tmp_path / "out").read_text().endswith("error: the job was stopped by SIGTERM\n")
    assert len(list(tmp_path.glob("saved?"))) == 2


def test_srun_makes_one_job(run, env):
    # Without bfrun, nothing keeps Open MPI off docker0.
    env = env | {"OMPI_MCA_btl_tcp_if_include": "10.77.0.0/24", "OMPI_MCA_pml": "ob1"}
    srun = ["srun", "--nodes=2", "--ntasks=2"]
    assert run(["-c", SIZE], wrapper=srun, program=sys.executable, env=env) == (0, "2\n", "")

    code, _, err = run(["-np", "2", "true"], wrapper=srun, env=env)
    assert code == 2
    assert (
        "error: srun has started 2 copies of bfrun\n"
        "cause: each would start a job of its own on the whole allocation\n"
        "hint: run bfrun once, without srun; for a separate job in each task, pass "
        "`-H localhost:N`\n"
    ) in err

    pmix = run(["-c", SIZE], wrapper=[*srun, "--mpi=pmix"], program=sys.executable, env=env)
    assert pmix[:2] == (0, "2\n"), pmix
    mpirun = ["--allow-run-as-root", sys.executable, "-c", SIZE]
    wrapper = salloc("--nodes=2 --ntasks=2")
    assert run(mpirun, wrapper=wrapper, program=BFRUN.with_name("mpirun"), env=env) == (
        0,
        "2\n",
        "",
    )


def test_the_example_script_starts_its_ranks_without_mpi(run, env, tmp_path):
    script = Path(__file__).parents[2] / "examples/train.sbatch"
    env = env | {"PATH": f"{BFRUN.parent}:{os.environ['PATH']}"}
    arguments = ["--quiet", "--wait", "--output=out", script, "-c", SIZE]
    assert run(arguments, program="sbatch", env=env)[0] == 0
    assert (tmp_path / "out").read_text() == "4\n"
