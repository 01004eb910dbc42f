"""Runs bfrun under a time limit, and checks that every job leaves nothing behind."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

BFRUN = Path(sys.executable).with_name("bfrun")
TIMEOUT = 60
PRELUDE = """\
import os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
def mark(name): Path(name).touch()
def wait_for(*names):
    while not all(map(os.path.exists, names)): time.sleep(0.01)
"""
# Ranks, each with an orphan in its own session, and a shared segment that only Python's
# resource tracker will remove. With IGNORED=TERM the orphan has to be killed, which takes a second.
UNTIDY = """
    from multiprocessing import shared_memory
    if "PMIX_RANK" in os.environ:
        from mpi4py import MPI
        MPI.COMM_WORLD.barrier()
    subprocess.run("trap '' INT HUP $IGNORED; sleep 600 &", shell=True, start_new_session=True)
    segment = shared_memory.SharedMemory(create=True, size=1)
    Path(f"pid{rank}").write_text(str(os.getpid()))
    mark(f"ready{rank}")
    wait_for("go")
    if rank == 1 and os.path.exists("fail"):
        os._exit(3)
"""
# Ranks with a worker each, which finish their step and save when a signal has come.
PREEMPTED = """
    import numpy as np
    import bluefog.numpy as bf
    bf.init()
    worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: mark(f"asked{rank}"))
    mark(f"ready{rank}")
    wait_for(f"asked{rank}", "go")
    if worker.communicate(b"batch")[0] == b"batch" and bf.allreduce(np.ones(1)) == 1:
        mark(f"saved{rank}")
"""


each_start = pytest.mark.parametrize("flags", [[], ["--mpi"]], ids=["plain", "mpi"])


def python(ranks, code):
    """bfrun's arguments for a program that has `rank`, and `mark` and `wait_for` to keep order."""
    return ["-np", str(ranks), sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


class Job:
    """A running bfrun, with `folder` as its working directory and a private TMPDIR."""

    def __init__(self, folder, arguments, *, env=None, launcher=(BFRUN,), **options):
        self.folder = folder
        # Not in `folder`: a DataLoader's socket lies in here, and its path may have only 107 bytes.
        self.temporary = Path(tempfile.mkdtemp(prefix="job-"))
        ours = ("OMP_", "OMPI_", "PYTHONUNBUFFERED", "SLURM")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        marks = {"TMPDIR": str(self.temporary), "TEST_JOB": str(folder)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(
            [*launcher, *arguments],
            cwd=folder,
            env=inherited | marks | (env or {}),
            start_new_session=True,
            **pipes | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.__exit__(None, None, None)
        shutil.rmtree(self.temporary, ignore_errors=True)

    def processes(self):
        """All that this job started, wherever they have moved in the process tree."""
        variable, found = b"TEST_JOB=%s\0" % os.fsencode(self.folder), []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if variable in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(psutil.Process(pid))
        return found

    def leftovers(self):
        return self.processes() + list(self.temporary.iterdir())

    def assert_clean(self):
        leftovers = self.leftovers()
        assert not leftovers, leftovers

    def wait_until_clean(self, but=()):
        """`but` names the programs that may stay."""

        def remains(item):
            with contextlib.suppress(psutil.NoSuchProcess):
                return isinstance(item, Path) or item.name() not in but

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not any(map(remains, self.leftovers())))
        leftovers = list(filter(remains, self.leftovers()))
        assert not leftovers, leftovers

    def wait_for(self, *names):
        wait_until(lambda: all((self.folder / name).exists() for name in names))

    def mark(self, name):
        (self.folder / name).touch()

    def signal_rank(self, rank, number):
        """The rank has written its process id to `pid<rank>`."""
        os.kill(int((self.folder / f"pid{rank}").read_text()), number)

    def finish(self, input=None):
        """Returns the exit code, stdout and stderr."""
        output = self.process.communicate(input, timeout=TIMEOUT)
        self.assert_clean()
        return self.process.returncode, *(os.fsdecode(stream or b"") for stream in output)


def run(folder, arguments, *, input=None, **options):
    with Job(folder, arguments, **options) as job:
        return job.finish(input)


def stand_in_driver(folder):
    """Puts the stand-in for NVIDIA's driver in `folder`, and returns the variable that selects it.

    STAND_IN_GPUS is then a number of GPUs, "broken" or "crash".
    """
    import stand_in  # Only pytest's own process has it on its path.

    built = Path(stand_in.environment()["BLUEFOG_NCCL_LIBRARY"])
    shutil.copy(built.with_name("libcuda.so.1"), folder)
    return {"LD_LIBRARY_PATH": str(folder)}


def script(path, text):
    """Writes a shell script that can be run."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
