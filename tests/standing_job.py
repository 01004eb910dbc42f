"""Jobs that stay up and run one test after another, since a job takes longer to start than a test.

Run as a script, this is one rank of such a job.
"""

import inspect
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import gpus
import pytest

import fork_server

BFRUN = Path(sys.executable).with_name("bfrun")
TIMEOUT = 240
#: How long the other ranks get to report once one has failed.
GRACE = 5
#: So that the tests take the same paths however many cores the machine has.
SETTINGS = {"BLUEFOG_OVERLAP": "always"}


class StandingJob:
    def __init__(self, size, transport, fork):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "log")
        self.size, self.ranks = size, []
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"{self.folder.name}/socket")
        self.listener.listen(size)
        self.listener.settimeout(TIMEOUT)
        python = fork_server.python() if fork else [sys.executable]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [BFRUN, "-np", str(size), *python, __file__, self.listener.getsockname()],
                cwd=self.folder.name,
                env=os.environ | gpus.environment() | SETTINGS | {"BLUEFOG_TRANSPORT": transport},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def run(self, task):
        """Returns what went wrong, if anything did."""
        while len(self.ranks) < self.size:
            self.ranks.append(Connection(self.listener.accept()[0].detach()))
        self.log.write_text("")
        for rank in self.ranks:
            rank.send_bytes(task)
        pending, failures, deadline = list(self.ranks), [], time.monotonic() + TIMEOUT
        while pending and (ready := wait(pending, max(deadline - time.monotonic(), 0))):
            pending.remove(ready[0])
            try:
                failure = ready[0].recv()
            except (EOFError, OSError):
                failure = "a rank died"
            if failure:
                failures.append(failure)
                deadline = min(deadline, time.monotonic() + GRACE)
        return failures + [f"{len(pending)} ranks did not finish"] * bool(pending)

    def close(self):
        self.process.terminate()
        self.process.wait(TIMEOUT)
        for connection in (*self.ranks, self.listener):
            connection.close()
        self.folder.cleanup()


class StandingJobs:
    """One job for each size and transport. A job in which a test has failed is not used again."""

    def __init__(self):
        self.jobs = {}

    def run(self, shape, test, inputs, is_fresh, fork):
        """With `fork`, a new job's ranks start with torch already imported."""
        # By value, so that the ranks get pytest's rewritten assertions.
        cloudpickle.register_pickle_by_value(inspect.getmodule(test))
        task = cloudpickle.dumps((test, *inputs))
        job = (not is_fresh and self.jobs.pop(shape, None)) or StandingJob(*shape, fork)
        try:
            if failures := job.run(task):
                pytest.fail("\n".join([*failures, job.log.read_text()]), pytrace=False)
        except BaseException:
            job.close()
            raise
        if is_fresh:
            job.close()
        else:
            self.jobs[shape] = job

    def close(self):
        while self.jobs:
            self.jobs.popitem()[1].close()


def serve(address):
    import bluefog.numpy as bf
    from bluefog.common.util import env

    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(address)
        connection = Connection(caller.detach())
    while True:
        task, failure = connection.recv_bytes(), None
        try:
            test, arguments, variables, setting = cloudpickle.loads(task)
            with env(**variables):
                bf.init()
                with setting():
                    test(**arguments)
            bf.shutdown()
        except BaseException:
            failure = f"rank {os.environ['OMPI_COMM_WORLD_RANK']}: {traceback.format_exc()}"
        connection.send(failure)


if __name__ == "__main__":
    serve(sys.argv[1])
