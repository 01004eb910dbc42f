"""Jobs on one host that bfrun did not start. tests/cluster has those on several."""

import contextlib
import signal
import socket
import sys
import textwrap

import psutil
import pytest
from bfrun_harness import BFRUN, TIMEOUT, Job, run, wait_until

PRELUDE = """\
import os, sys, time
from pathlib import Path
import numpy as np, bluefog.numpy as bf
def report():
    x = np.full(100_000, float(bf.rank()))
    print(f"{bf.rank()} of {bf.size()}: {bf.allreduce(x)[-1]}\\n", end="", flush=True)
"""
TWO = ["0 of 2: 0.5", "1 of 2: 0.5"]


def write(folder, code="bf.init(); report()"):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))


@pytest.fixture
def port():
    """Bound, so that no other test takes it, but in a way that lets torch listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


@pytest.fixture
def start(tmp_path, port):
    """Starts one rank by hand, in a folder of its own below the program's."""
    with contextlib.ExitStack() as stack:

        def start(rank, size=2, **variables):
            (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            env |= {"RANK": str(rank), "WORLD_SIZE": str(size), **variables}
            job = Job(folder, ["../train.py"], launcher=[sys.executable], env=env)
            return stack.enter_context(job)

        yield start


def lines(*results):
    assert all(code == 0 for code, _, _ in results), results
    return sorted(line for _, out, _ in results for line in out.splitlines())


def failure(job):
    code, out, err = job.finish()
    assert (code, out) == (1, ""), err
    return err.splitlines()[-1]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_plain_mpirun(tmp_path, transport):
    write(tmp_path)
    mpirun = [BFRUN.with_name("mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    env = {"BLUEFOG_TRANSPORT": transport}
    assert lines(run(tmp_path, [sys.executable, "train.py"], launcher=mpirun, env=env)) == TWO


@pytest.mark.thorough
def test_torchrun_across_a_restart(tmp_path):
    write(
        tmp_path,
        """
        bf.init()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            bf.rank() and os._exit(1)
            time.sleep(600)
        report()
        """,
    )
    torchrun = [BFRUN.with_name("torchrun"), "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--max-restarts=1"]
    # As if srun had started torchrun. torch leaves folders in TMPDIR.
    env = {"TMPDIR": str(tmp_path), "PMIX_RANK": "0", "SLURM_PROCID": "0"}
    assert lines(run(tmp_path, ["train.py"], launcher=torchrun, env=env)) == TWO


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "before", "inside"),
    [
        ("spawn", "os.environ['WORLD_SIZE'] = '2'", ""),
        ("fork", "os.environ |= {'WORLD_SIZE': '2', 'BLUEFOG_TRANSPORT': 'tcp'}", ""),
        ("fork", "", "dist.init_process_group('gloo', STORE, rank=index, world_size=2)"),
    ],
)
def test_torch_spawn(tmp_path, method, before, inside):
    write(
        tmp_path,
        f"""
        import torch.distributed as dist, torch.multiprocessing as mp
        STORE = {(tmp_path / "store").as_uri()!r}
        def train(index):
            {inside}
            bf.init()
            assert bf.rank() == index
            report()
        if __name__ == "__main__":
            {before}
            mp.start_processes(train, nprocs=2, start_method="{method}")
        """,
    )
    env = {"TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    with Job(tmp_path, ["train.py"], launcher=[sys.executable], env=env) as job:
        out, err = map(bytes.decode, job.process.communicate(timeout=TIMEOUT))
    assert lines((job.process.returncode, out, err)) == TWO


@pytest.mark.parametrize(
    ("transport", "address"), [("auto", "localhost"), ("tcp", "127.0.0.1"), ("tcp", "::1")]
)
def test_ranks_started_by_hand_in_any_order(tmp_path, start, transport, address):
    write(
        tmp_path,
        """
        Path("waiting").touch()
        bf.init()
        report()
        Path("done").touch()
        sys.stdin.read()
        """,
    )
    variables = {"BLUEFOG_TRANSPORT": transport, "MASTER_ADDR": address}
    first = start(1, **variables)
    first.wait_for("waiting")
    jobs = [start(0, **variables), first]
    for job in jobs:
        job.wait_for("done")
        sockets = psutil.Process(job.process.pid).net_connections("inet")
        expected = {address} if transport == "tcp" else set()
        assert {it.laddr.ip for it in sockets} == expected
    for job in jobs:
        job.process.stdin.close()
        job.process.stdin = None
    assert lines(*(job.finish() for job in jobs)) == TWO


def test_misfits_are_refused_with_the_cause_and_the_job_starts(tmp_path, start):
    write(tmp_path)
    secret = {"BLUEFOG_SECRET": "sesame"}
    first = start(0, **secret)
    assert failure(start(1)).endswith(
        "rank 0 has another secret; give all ranks the same BLUEFOG_SECRET, or none"
    )
    assert failure(start(1, 3, **secret)) == (
        "RuntimeError: init on rank 1: the job's size is 3 on rank 1, but 2 on rank 0"
    )
    assert "in a second process of rank 0" in failure(start(0, **secret))
    assert lines(start(1, **secret).finish(), first.finish()) == TWO


def test_a_rank_that_never_comes_is_named(tmp_path, start):
    write(tmp_path)
    assert failure(start(0, 3, BLUEFOG_TIMEOUT="0.1")).startswith(
        "TimeoutError: init on rank 0: ranks 1, 2 never came in 0.1 s; every rank of the 3 must"
    )
    assert "init on rank 1: rank 0 never answered" in failure(start(1, BLUEFOG_TIMEOUT="0.1"))


def test_ctrl_c_ends_the_wait(tmp_path, start):
    write(tmp_path)
    job = start(0)
    sockets = psutil.Process(job.process.pid).net_connections
    wait_until(lambda: any("bluefog-job" in it.laddr for it in sockets("unix")))
    job.process.send_signal(signal.SIGINT)
    assert job.finish()[2].endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_rank_that_is_killed_is_noticed_without_a_launcher(tmp_path, start, transport):
    write(
        tmp_path,
        """
        bf.init()
        bf.barrier()
        if bf.rank():
            while not Path("../passed").exists(): time.sleep(0.01)
            # An orphan, which must hide the death from nobody.
            os.fork() or time.sleep(600)
            os.kill(os.getpid(), 9)
        Path("../passed").touch()
        bf.barrier()
        """,
    )
    first, _ = (start(rank, BLUEFOG_TRANSPORT=transport) for rank in (0, 1))
    message = failure(first)
    assert "PeerLostError" in message
    assert "its process has ended" in message
    write(tmp_path)
    assert lines(*[job.finish() for job in [start(0), start(1)]]) == TWO


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "2"}, "RANK is '2', but must be a whole number from 0 to 1"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT is 'http', but must be a whole number from 1 to"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}, "RANK is 1 in srun's task 0"),
        ({"MASTER_ADDR": ""}, "this is rank 1 of 2, but MASTER_ADDR is not set"),
        ({"BLUEFOG_TRANSPORT": "mpi"}, "BLUEFOG_TRANSPORT is 'mpi', but neither bfrun nor mpirun"),
    ],
)
def test_bad_variables_are_named(tmp_path, start, variables, message):
    write(tmp_path)
    assert failure(start(1, **variables)).startswith(f"ValueError: {message}")


def test_a_forked_rank_that_fails_exits_without_waiting_for_its_peer(tmp_path, port):
    write(
        tmp_path,
        """
        import multiprocessing
        def train(rank):
            os.environ["RANK"] = str(rank)
            bf.init()
            time.sleep(600) if rank else sys.exit(3)
        multiprocessing.set_start_method("fork")
        ranks = [multiprocessing.Process(target=train, args=[n]) for n in (0, 1)]
        [it.start() for it in ranks]
        ranks[0].join()
        ranks[1].kill()
        print(ranks[0].exitcode)
        """,
    )
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": port}
    assert run(tmp_path, ["train.py"], launcher=[sys.executable], env=env) == (0, "3\n", "")
