"""Clusters, from Python."""

from __future__ import annotations

import asyncio
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from bluefog.notebook._profile import DEFAULT_PROFILE, ClusterError, Profile
from bluefog.notebook._supervisor import START_TIMEOUT, Supervisor

if TYPE_CHECKING:
    from ipyparallel import Client

#: Seconds for a cluster to answer a command that takes no work.
ANSWER_TIMEOUT = 30


def _connect(profile: Profile) -> Client:
    from ipyparallel import Client

    return Client(str(profile.client_file), timeout=ANSWER_TIMEOUT)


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

        with Cluster(4) as client:
            client[:].execute("import bluefog.torch as bf; bf.init()", block=True)

    In a notebook, call `start` in one cell, use `%%px` in the next, and `stop` in the last.

    Args:
        num_proc: The number of engines.
        profile: The IPython profile, by which `ibfrun` and other clients can find the cluster.
        enable_heartbeat: Whether to give up an engine that has been silent for 30 s.
        **options: Those of `ibfrun start`, such as `hosts="a:2,b:2"` or `ssh_port=2222`.
    """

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
        """Returns once all engines are ready, with a client for which `%%px` is active."""
        if self._thread and self._thread.is_alive():
            raise ClusterError("this cluster is running already")
        self.stop()
        ready: Future[None] = Future()

        def on_ready(_: int) -> None:
            if not ready.done():
                ready.set_result(None)

        say = partial(print, file=sys.stderr)
        supervisor = Supervisor(self._profile, self._options, self._heartbeat, say, on_ready)

        def supervise() -> None:
            try:
                asyncio.run(supervisor.run())
                if not ready.done():
                    raise ClusterError("the cluster was stopped while it started")
            except Exception as error:
                say(error) if ready.done() else ready.set_exception(error)

        self._supervisor = supervisor
        self._thread = threading.Thread(target=supervise, name="ibfrun", daemon=True)
        self._thread.start()
        try:
            ready.result()
            self._client = _connect(self._profile)
        except BaseException:
            self.stop()
            raise
        return self._client

    def restart(self) -> Client:
        """Replace the engines by new ones. Clients stay connected, unless the cluster had ended."""
        if not (self._client and self._thread and self._thread.is_alive()):
            return self.start()
        size = restart(self._profile)
        self._client.wait_for_engines(size, timeout=ANSWER_TIMEOUT, interactive=False)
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
