"""Signals, and that no way of ending leaves a process or a file."""

import os
import signal
import time
from multiprocessing.connection import Listener
from pathlib import Path

import psutil
import pytest
from bfrun_harness import BFRUN, TIMEOUT, UNTIDY, Job, each_start, python, run, wait_until

#: A rank's ancestors, nearest first.
PARTS = {"": ["wrapper", "agent", "bfrun"], "--mpi": ["wrapper", "mpirun", "agent", "bfrun"]}


def rank_process(job, rank):
    job.wait_for(f"ready{rank}")
    return psutil.Process(int((job.folder / f"pid{rank}").read_text()))


def shared_files(job):
    """The files and folders in /dev/shm that the two ranks use."""
    maps = [entry for rank in range(2) for entry in rank_process(job, rank).memory_maps()]
    files = {Path(entry.path) for entry in maps if entry.path.startswith("/dev/shm/")}
    assert any("segment" in file.name for file in files) == ("--mpi" in job.process.args)
    return (files | {file.parent for file in files}) - {Path("/dev/shm")}


@pytest.mark.parametrize(
    ("ending", "code", "last_line"),
    [
        ("success", 0, None),
        ("failure", 3, "error: rank 1 exited with code 3"),
        ("SIGINT", 130, "error: the job was stopped by SIGINT"),
        ("SIGTERM", 143, "error: the job was stopped by SIGTERM"),
        ("SIGHUP", 129, "error: the job was stopped by SIGHUP"),
    ],
)
@each_start
def test_nothing_is_left_when_bfrun_returns(tmp_path, flags, ending, code, last_line):
    env = {"IGNORED": "TERM" * (ending == "failure")}
    with Job(tmp_path, [*flags, *python(2, UNTIDY)], env=env) as job:
        files = shared_files(job)
        if ending.startswith("SIG"):
            job.process.send_signal(getattr(signal, ending))
        else:
            job.mark("fail" if ending == "failure" else "pass")
            job.mark("go")
        actual, _, err = job.finish()
        assert actual == code
        assert last_line is None or err.splitlines()[-1] == last_line
        assert [file for file in files if file.exists()] == []


@pytest.mark.parametrize(("flag", "victim"), [(it, part) for it in PARTS for part in PARTS[it]])
def test_nothing_is_left_after_a_part_is_killed(tmp_path, flag, victim):
    env = {"IGNORED": "TERM" * (victim == "wrapper")}
    with Job(tmp_path, [*flag.split(), *python(2, UNTIDY)], env=env) as job:
        files = shared_files(job)
        rank_process(job, 1).parents()[PARTS[flag].index(victim)].kill()
        assert job.process.wait(TIMEOUT) != 0
        wait_until(lambda: not job.leftovers() and not any(file.exists() for file in files))


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@each_start
def test_nothing_is_left_after_a_signal_during_start_up(tmp_path, flags, number):
    # A rank inside MPI_Init ignores Ctrl-C, and would sit out the grace period.
    program = "from mpi4py import MPI; " * bool(flags) + "time.sleep(600)"
    arguments = [*flags, "--grace-period", "0", *python(3, program)]
    for delay in [0, 0.002, 0.01, 0.02, 0.04, 0.08, 0.16]:
        with Job(tmp_path, arguments) as job:
            time.sleep(delay)
            job.process.send_signal(number)
            assert job.process.wait(TIMEOUT) in (-number, 128 + number)
            job.wait_until_clean()


def test_ctrl_c_lets_finally_blocks_run(tmp_path):
    program = """
        try:
            mark(f"ready{rank}")
            time.sleep(600)
        finally:
            time.sleep(0.2 * rank)
            print("saved", rank)
    """
    with Job(tmp_path, python(2, program)) as job:
        job.wait_for("ready0", "ready1")
        os.killpg(job.process.pid, signal.SIGINT)
        code, out, _ = job.finish()
        assert (code, sorted(out.splitlines())) == (130, ["saved 0", "saved 1"])


def test_ctrl_z_suspends_the_ranks_too(tmp_path):
    program = "Path('pid0').write_text(str(os.getpid())); mark('ready0'); wait_for('go')"
    with Job(tmp_path, python(1, program)) as job:
        both = rank_process(job, 0), psutil.Process(job.process.pid)
        job.process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in both))
        job.mark("go")
        job.process.send_signal(signal.SIGCONT)
        assert job.finish() == (0, "", "")


def test_nohup_is_honoured_and_user_signals_are_passed_on(tmp_path):
    program = """
        signal.signal(signal.SIGUSR1, lambda *_: mark("go"))
        mark("ready")
        wait_for("go")
    """
    with Job(tmp_path, python(1, program), launcher=["nohup", BFRUN]) as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGHUP)
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish() == (0, "", "")


def test_a_signalled_workers_folder_is_removed_and_no_other(tmp_path_factory):
    # A socket's path has at most 107 bytes, which the usual `tmp_path` would exceed under xdist.
    tmp_path = tmp_path_factory.mktemp("t")
    program = """
        from multiprocessing.connection import Listener
        os.mkdir("mine")
        listeners = Listener(), Listener(os.path.abspath("mine/socket"))
        mark("ready")
        time.sleep(600)
    """
    (folder := tmp_path / "a b").mkdir()
    other = tmp_path / "pymp-other"
    other.mkdir()
    with Listener(str(other / "socket")), Job(folder, python(1, program)) as job:
        job.wait_for("ready")
        assert list(job.temporary.glob("pymp-*"))
        job.process.send_signal(signal.SIGTERM)
        assert job.finish()[0] == 143
        assert (other / "socket").exists()
    assert (folder / "mine").exists()


@pytest.mark.thorough
def test_an_exception_leaves_nothing_of_a_data_loader(tmp_path):
    program = """
        from torch.utils.data import DataLoader
        for _ in DataLoader(range(100), num_workers=1):
            mark(f"loading{rank}")
            wait_for("loading0", "loading1")
            time.sleep(600 * rank)
            raise ValueError("bad batch")
    """
    code, _, err = run(tmp_path, python(2, program))
    assert code == 1
    assert err.endswith("ValueError: bad batch\nerror: rank 0 exited with code 1\n")
