"""Runs a cluster: ipyparallel's controller, and one bfrun job whose ranks are the engines.

The supervisor lives in `ibfrun start`, or in a thread of the process that made a `Cluster`. It
starts those two children, answers commands such as `ibfrun stop`, and ends both if either fails.
"""

import itertools
import json
import math
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from typing import NamedTuple

from bluefog.notebook._child import STOP_TIMEOUT, Child
from bluefog.notebook._options import bfrun_command
from bluefog.notebook._profile import ClusterError, Profile

#: Seconds for each of the trial job, the controller and the engines to start.
START_TIMEOUT = 180
POLL_INTERVAL = 0.05
TRIAL = "import os; print('launcher', os.environ['BLUEFOG_LAUNCHER_ADDRESS'])"


class Report(NamedTuple):
    """The controller's state, which it sends whenever that changes."""

    #: What engines need to connect, as JSON. It includes the keys.
    connection: str = ""
    #: How often the controller has been told that the engines were replaced.
    restarts: int | None = None
    #: Says which engines are not registered. It is empty if all are.
    missing: str = ""


class JobError(ClusterError):
    """bfrun has failed. `code` is its exit code, as a shell would give it."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code if code >= 0 else 128 - code


class _Stopped(Exception):
    """The cluster is ending because someone asked for that."""


class Supervisor:
    """`warn` gets bfrun's warnings. `on_ready` gets the number of engines after each start."""

    def __init__(
        self,
        profile: Profile,
        options: Mapping[str, object],
        heartbeat: bool,
        warn: Callable[[str], object],
        on_ready: Callable[[int], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._profile, self._bfrun, self._heartbeat = profile, bfrun_command(options), heartbeat
        self._warn, self._on_ready, self._clock = warn, on_ready, clock
        self._folder, self._environment = os.getcwd(), dict(os.environ)
        self._controller: Child | None = None
        self._size = 0
        self._is_ready = self._is_stopping = False
        self._awaiting_restart: list[socket.socket] = []
        self.report = Report()
        #: The bfrun that is running: first a trial job, and then the engines.
        self.job: Child | None = None

    def stop(self) -> None:
        """Makes `run` end everything and return. Any thread or signal handler may call this."""
        self._is_stopping = True

    def run(self) -> None:
        with suppress(_Stopped), ExitStack() as self._at_end, ExitStack() as resources:
            self._listener = resources.enter_context(self._profile.occupy())
            self._pipe, controllers_end = map(resources.enter_context, Pipe())
            controller = self._start_controller(self._run_trial(), controllers_end.fileno())
            self._controller = resources.enter_context(controller)
            for restarts in itertools.count():
                self._run_engines(restarts)

    def _run_trial(self) -> str:
        """Has bfrun check the hosts. Returns the address at which engines can reach this one."""
        command = [*self._bfrun, sys.executable, "-ISc", TRIAL]
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            with Child(command, output, cwd=self._folder, env=self._environment) as job:
                self.job = job
                self._await_start("a trial job", lambda: job.poll() is not None)
            output.seek(0)
            addresses = [line.split()[1] for line in output if line.startswith("launcher ")]
        if job.returncode:
            raise JobError(f"the engines cannot be launched:\n{job.stderr_tail()}", job.returncode)
        if warnings := job.stderr_tail():
            self._warn(warnings)
        if ":" in addresses[0]:
            raise ClusterError(
                f"the hosts' network is IPv6 ({addresses[0]}), which ipyparallel does not support; "
                "choose an IPv4 one with --network-interface"
            )
        self._size = len(addresses)
        return addresses[0]

    def _start_controller(self, address: str, pipe: int) -> Child:
        arguments = [self._profile.name, str(self._profile.client_file), address, self._size]
        command = [sys.executable, "-m", "bluefog.notebook._controller"]
        command.append(json.dumps([*arguments, self._heartbeat, pipe]))
        return Child(command, cwd="/", env=self._environment, pass_fds=[pipe])

    def _run_engines(self, restarts: int) -> None:
        """Returns when a restart has been asked for, and these engines are gone."""
        self.job = None
        self._pipe.send(restarts)
        what = "the new engines" if restarts else "the controller"
        self._await_start(what, lambda: self.report.restarts == restarts)
        command = [*self._bfrun, sys.executable, "-m", "bluefog.notebook._engine"]
        command += [self._profile.name, str(restarts), *["--heartbeat"] * self._heartbeat]
        # The keys travel in the environment, which bfrun keeps off command lines.
        environment = self._environment | {"IPP_CONNECTION_INFO": self.report.connection}
        with Child(command, cwd=self._folder, env=environment) as self.job:
            self._await_start("the engines", lambda: not self.report.missing)
            self._is_ready = True
            self._on_ready(self._size)
            while self._awaiting_restart:
                self._answer(self._awaiting_restart.pop())
            self._wait(lambda: not self._is_ready or bool(self.report.missing))
            # If an engine has died, or all are shutting down, bfrun will soon end and say so.
            if not self._wait(lambda: not self._is_ready, STOP_TIMEOUT):
                raise ClusterError("an engine has been shut down, or has stopped answering")

    def _await_start(self, what: str, is_up: Callable[[], bool]) -> None:
        if not self._wait(is_up, START_TIMEOUT):
            lines = [f"{what} did not start within {START_TIMEOUT} s", self.report.missing]
            lines += [child.stderr_tail() for child in (self.job, self._controller) if child]
            raise ClusterError("\n".join(filter(None, lines)))

    def _wait(self, is_done: Callable[[], bool], timeout: float = math.inf) -> bool:
        """Serves commands until `is_done()`; False on timeout. Raises if the cluster ends."""
        deadline = self._clock() + timeout
        while not is_done():
            if self._clock() > deadline:
                return False
            readable = wait([self._listener, self._pipe], POLL_INTERVAL)
            if self._pipe in readable:
                self.report = self._pipe.recv()
            if self._listener in readable:
                self._take_command(self._listener.accept()[0])
            self._raise_if_over()
        return True

    def _raise_if_over(self) -> None:
        """A child that exits with 0 after a good start has been shut down by a client."""
        if self._is_stopping:
            raise _Stopped
        for child in (self._controller, self.job) if self._controller else ():
            if child is None or (code := child.poll()) is None:
                continue
            if code == 0 and self._is_ready:
                raise _Stopped
            tail = child.stderr_tail()
            if child is self.job:
                raise JobError(f"the engines have ended:\n{tail}", code or 1)
            raise ClusterError(f"the controller has ended with code {code}\n{tail}".strip())

    def _take_command(self, caller: socket.socket) -> None:
        command = b""
        caller.settimeout(STOP_TIMEOUT)
        with suppress(OSError):
            command = caller.recv(64)
        if command == b"stop\n":
            self.stop()
            self._at_end.callback(self._answer, caller)
        elif command == b"restart\n":
            self._is_ready = False
            self._awaiting_restart.append(self._at_end.enter_context(caller))
        else:
            self._answer(caller)

    def _answer(self, caller: socket.socket) -> None:
        answer = {"host": socket.gethostname(), "folder": self._folder, "pid": os.getpid()}
        answer |= {"engines": self._size, "ready": self._is_ready}
        with caller, suppress(OSError):
            caller.sendall(json.dumps(answer).encode() + b"\n")
