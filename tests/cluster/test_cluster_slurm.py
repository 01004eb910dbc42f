"""bfrun, mpirun and srun under a real Slurm, with ssh out of reach."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from bfrun_harness import BFRUN, UNTIDY, python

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


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("--batch --signal=TERM", "SIGTERM"),
        ("", "SIGTERM"),
        ("--signal=USR1", "SIGUSR1"),
        ("--full --signal=USR1", "SIGUSR1"),
        ("--batch --signal=USR1", "SIGUSR1"),
    ],
)
def test_slurms_signals_let_ranks_on_every_node_save(start, env, tmp_path, how, name):
    program = """
        import bluefog.numpy as bf
        bf.init()
        caught = []
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, lambda it, _: caught.append(signal.Signals(it).name))
        mark(f"ready{rank}")
        while not caught:
            time.sleep(0.01)
        time.sleep(3)
        bf.barrier()
        print("saved after", *caught)
    """
    (tmp_path / "job").write_text('#!/bin/sh\nexec "$@"\n')
    submit = f"""
        id=$(sbatch --parsable --output=out --nodes=2 --ntasks=2 job "$@")
        until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.05; done
        scancel {how} "$id"
        while squeue --noheader | grep -q .; do sleep 0.05; done
    """
    flags = ["--mpi"] * (how == "--batch --signal=USR1")
    with start([*flags, *python(2, program)], wrapper=["sh", "-c", submit, "sh"], env=env) as job:
        assert job.finish()[0] == 0
    out = (tmp_path / "out").read_text()
    assert out.count(f"saved after {name}\n") == 2, out
    assert ("error: the job was stopped by SIGTERM" in out) == (name == "SIGTERM"), out


def test_a_heterogeneous_job_runs_on_all_its_components(run, env):
    allocation = salloc(
        "--nodelist=node2 --ntasks=1 --gpus=1 : --nodelist=node3 --ntasks=2 --gpus=2"
    )
    code, out, err = run(python(3, WHERE), wrapper=allocation, env=env)
    assert (code, out.split()[:3]) == (0, ["node2:0", "node3:0,1", "node3:0,1"]), err
    code, _, err = run(["--mpi", *python(3, WHERE)], wrapper=allocation, env=env)
    assert (code, "--mpi cannot span a heterogeneous job" in err) == (2, True), err


def test_each_task_of_an_array_gets_its_own_gpus(run, env, tmp_path):
    # Both tasks exist while either looks, and the first has been given more than the last.
    (tmp_path / "job").write_text(
        '#!/bin/sh\ntouch "in$SLURM_ARRAY_TASK_ID"\nuntil [ -e in1 ]; do sleep 0.05; done\n'
        '"$@"\ntouch "done$SLURM_ARRAY_TASK_ID"\n'
        "until [ -e done0 ] && [ -e done1 ]; do sleep 0.05; done\n"
    )
    flags = "--quiet --wait --output=out%a --array=0-1 --nodelist=node[2-3] --ntasks=2 --gpus=2"
    assert run(python(2, WHERE), wrapper=["sbatch", *flags.split(), "job"], env=env)[0] == 0
    outs = sorted((tmp_path / f"out{task}").read_text() for task in range(2))
    assert outs == ["node2:0 node3:0 True\n", "node2:1 node3:1 True\n"]


def test_ranks_started_from_an_interactive_step_see_all_the_gpus_of_their_host(run, env):
    in_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    srun = ["srun", "--pty", "--nodelist=node2", "--ntasks=2", "--gpus-per-task=1"]
    out = run(python(2, WHERE), wrapper=[*in_terminal, *srun], env=env)[1]
    assert out.strip() == "node2:0,1 node2:0,1 True"


def test_mpirun_starts_its_daemons_by_srun(run, env):
    allocation = salloc("--nodelist=node[2-3] --ntasks-per-node=2 --gpus-per-task=1")
    expected = "node2:0,1 node2:0,1 node3:0,1 node3:0,1 True\n"
    assert run(["--mpi", *python(4, WHERE)], wrapper=allocation, env=env) == (0, expected, "")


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
    without_mpi = env | {"BLUEFOG_MPI_PREFIX": "/nowhere"}
    pmix = run(["-c", SIZE], wrapper=[*srun, "--mpi=pmix"], program=sys.executable, env=without_mpi)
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


def test_the_tasks_of_srun_go_on_without_their_first(run, env, tmp_path):
    # Once a task has been killed, srun no longer waits for the others' last output.
    code = f"""
        import bluefog.numpy as bf
        bf.init()
        bf.barrier()
        bf.rank() or os.kill(os.getpid(), signal.SIGKILL)
        with open(f"{tmp_path}/result{{bf.rank()}}", "w") as file:
            print(bf.allgather_object(bf.rank()), file=file)
    """
    flags = ["--mpi=none", "--nodes=3", "--kill-on-bad-exit=0", "--wait=0", sys.executable, "-c"]
    variables = env | {"BLUEFOG_MIN_NP": "2", "BLUEFOG_SECRET": "a secret for tests"}
    arguments = [*flags, "import os, signal\n" + textwrap.dedent(code)]
    _, _, errors = run(arguments, program="srun", env=variables)
    assert [it.read_text() for it in tmp_path.glob("result?")] == ["[1, 2]\n"] * 2, errors
    assert "rank 0 has died; going on with 2 ranks" in errors
