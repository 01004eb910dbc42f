"""Starts and controls a cluster from Python, as `ibfrun` does from a shell."""

from __future__ import annotations

import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from bluefog.notebook._profile import DEFAULT_PROFILE, ClusterError, Profile
from bluefog.notebook._supervisor import START_TIMEOUT, Supervisor

if TYPE_CHECKING:
    from ipyparallel import Client

#: Seconds for a cluster to answer a command that takes no work.
ANSWER_TIMEOUT = 30


def _connect(profile: Profile) -> Client:
    from ipyparallel import Client

    return Client(str(profile.client_file), timeout=ANSWER_TIMEOUT)


def await_output(client: Client) -> None:
    """Waits until the engines' output reaches `client`. ZeroMQ drops it while they connect."""
    deadline = time.monotonic() + ANSWER_TIMEOUT
    while time.monotonic() < deadline:
        result = client[:].execute("pass", silent=True, block=False)
        result.get(ANSWER_TIMEOUT)
        if result.wait_for_output(0.2):
            return
    raise ClusterError(f"the engines' output has not arrived within {ANSWER_TIMEOUT} s")


def interrupt(profile: str = DEFAULT_PROFILE) -> None:
    """Raise `KeyboardInterrupt` in whatever cell each engine is running, on every host."""
    files = Profile(profile)
    if files.ask("status", ANSWER_TIMEOUT)["ready"]:
        with closing(_connect(files)) as client:
            client.send_signal(signal.SIGINT, block=False).result(ANSWER_TIMEOUT)


def restart(profile: Profile) -> int:
    """Returns the number of engines."""
    return int(profile.ask("restart", START_TIMEOUT + ANSWER_TIMEOUT)["engines"])


class Cluster:
    """Engines that this process starts, and that end with it at the latest.

    `with Cluster(4) as client:` gives a client of ipyparallel for the block. In a notebook, call
    `start` in one cell, use `%%px` in the next, and `stop` in the last.

    Args:
        num_proc: The number of engines.
        profile: The IPython profile, by which `ibfrun` and other clients can find the cluster.
        enable_heartbeat: Whether to give up an engine that has been silent for 30 s.
        **options: Those of `ibfrun start`, such as `hosts="a:2,b:2"` or `ssh_port=2222`.
    """

    _started: ClassVar[dict[Path, Cluster]] = {}

    def __init__(
        self,
        num_proc: int,
        *,
        profile: str = DEFAULT_PROFILE,
        enable_heartbeat: bool = False,
        **options: object,
    ) -> None:
        self._profile = Profile(profile)
        self._options, self._heartbeat = {"num_proc": num_proc, **options}, enable_heartbeat
        self._client: Client | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> Client:
        """Returns once all engines are ready, with a client for which `%%px` is active.

        An earlier cluster that this process has started under the same profile is stopped.
        """
        from IPython.core.getipython import get_ipython

        # When a cell is run again, the user has no handle on the cluster that it started before.
        if earlier := self._started.pop(self._profile.client_file, None):
            earlier.stop()
        self._started[self._profile.client_file] = self
        ready: Future[None] = Future()

        def on_ready(_: int) -> None:
            if not ready.done():
                ready.set_result(None)

        warn = partial(print, file=sys.stderr)
        self._supervisor = Supervisor(self._profile, self._options, self._heartbeat, warn, on_ready)

        def supervise() -> None:
            try:
                self._supervisor.run()
                if not ready.done():
                    raise ClusterError("the cluster was stopped while it started")
            except Exception as error:
                warn(error) if ready.done() else ready.set_exception(error)

        self._thread = threading.Thread(target=supervise, name="ibfrun", daemon=True)
        self._thread.start()
        try:
            ready.result()
            self._client = _connect(self._profile)
            await_output(self._client)
        except BaseException:
            self.stop()
            raise
        if get_ipython():
            self._client.activate()  # Only a kernel's first client does that by itself.
        return self._client

    def restart(self) -> Client:
        """Replace the engines by new ones. Clients stay connected, unless the cluster had ended."""
        if not (self._client and self._thread and self._thread.is_alive()):
            return self.start()
        size = restart(self._profile)
        self._client.wait_for_engines(size, timeout=ANSWER_TIMEOUT, interactive=False)
        await_output(self._client)
        return self._client

    def stop(self) -> None:
        """End the engines and the controller, if they are running."""
        if self._thread:
            self._supervisor.stop()
            self._thread.join()
        if self._client:
            self._client.close()
        self._thread = self._client = None

    def __enter__(self) -> Client:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
