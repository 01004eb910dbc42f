"""Runs bfrun under a time limit, and checks that every job leaves nothing behind."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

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


def python(ranks, code):
    """bfrun's arguments for a program that has `rank`, and `mark` and `wait_for` to keep order."""
    return ["-np", str(ranks), sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


class Job:
    """A running bfrun, with `folder` as its working directory and a private TMPDIR inside."""

    def __init__(self, folder, arguments, *, env=None, launcher=(BFRUN,), **options):
        self.folder = folder
        self.temporary = folder / "tmp"
        self.temporary.mkdir(exist_ok=True)
        ours = ("OMP_", "OMPI_", "PYTHONUNBUFFERED")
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

    def processes(self):
        """All that this job started, wherever they have moved in the process tree."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_JOB") == str(self.folder)
        ]

    def leftovers(self):
        return self.processes() + list(self.temporary.iterdir())

    def wait_for(self, *names):
        wait_until(lambda: all((self.folder / name).exists() for name in names))

    def mark(self, name):
        (self.folder / name).touch()

    def finish(self, input=None):
        """Returns the exit code, stdout and stderr."""
        output = self.process.communicate(input, timeout=TIMEOUT)
        leftovers = self.leftovers()
        assert not leftovers, leftovers
        return self.process.returncode, *(os.fsdecode(stream or b"") for stream in output)


def run(folder, arguments, *, input=None, **options):
    with Job(folder, arguments, **options) as job:
        return job.finish(input)
