"""A cluster's files in an IPython profile, and the socket on which it takes commands.

No process id is ever read from a file and signalled: it may belong to someone else by then.
"""

import fcntl
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

DEFAULT_PROFILE = "bluefog"


class ClusterError(RuntimeError):
    """A cluster could not be started or reached, or has ended by itself."""


class NotRunningError(ClusterError):
    """The profile has no cluster."""


class Profile:
    def __init__(self, name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ClusterError(f"a profile's name holds letters, digits, _, . and -, not {name!r}")
        if find_spec("ipyparallel") is None:
            raise ClusterError("clusters need ipyparallel: pip install 'bluefog-rs[notebook]'")
        from IPython.paths import get_ipython_dir

        self.name = name
        self._folder = Path(get_ipython_dir(), f"profile_{name}", "security")
        #: What `ipyparallel.Client(profile=...)` reads.
        self.client_file = self._folder / "ipcontroller-client.json"
        #: Locked by the cluster, and holds the name of its host.
        self._lock = self._folder / "ibfrun.lock"
        self._socket = self._folder / "ibfrun.socket"

    @contextmanager
    def _address(self) -> Iterator[str]:
        """The socket's path may be longer than an address can be."""
        folder = os.open(self._folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self._socket.name}"
        finally:
            os.close(folder)

    @contextmanager
    def claim(self) -> Iterator[socket.socket]:
        """Become the profile's one cluster. Gives the socket to serve."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.chmod(0o700)
        with self._lock.open("a") as lock, socket.socket(socket.AF_UNIX) as listener:
            if not _try_to_lock(lock.fileno()):
                raise ClusterError(
                    f"profile {self.name} has a cluster already, on {self._lock.read_text()}; "
                    f"end it with `ibfrun stop --ipython-profile {self.name}`, or choose another"
                )
            try:
                lock.truncate(0)
                print(socket.gethostname(), end="", file=lock, flush=True)
                self._tidy()
                with self._address() as address:
                    listener.bind(address)
                listener.listen()
                yield listener
            finally:
                self._tidy()
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may share the file.

    def _tidy(self) -> None:
        for path in (self._socket, self.client_file):
            path.unlink(missing_ok=True)

    def is_claimed(self) -> bool:
        try:
            with self._lock.open("r+") as lock:
                return not _try_to_lock(lock.fileno())
        except FileNotFoundError:
            return False

    def ask(self, command: str, timeout: float) -> dict[str, Any]:
        """The cluster's answer to a command, which comes once that has been carried out."""
        with socket.socket(socket.AF_UNIX) as caller:
            caller.settimeout(timeout)
            try:
                with self._address() as address:
                    caller.connect(address)
                caller.sendall(f"{command}\n".encode())
                line = caller.makefile().readline()
            except (FileNotFoundError, ConnectionError):
                raise self._unreachable() from None
            except TimeoutError:
                raise ClusterError(
                    f"the cluster of profile {self.name} has not answered in {timeout:g} s; "
                    "is its `ibfrun start` suspended?"
                ) from None
        if not line:
            raise self._unreachable()
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise ClusterError(answer["error"])
        return answer

    def _unreachable(self) -> ClusterError:
        if self.is_claimed() and (host := self._lock.read_text()) != socket.gethostname():
            return ClusterError(f"the cluster of profile {self.name} is on {host}; ask it there")
        return NotRunningError(f"profile {self.name} has no cluster")

    def wait_until_free(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.is_claimed():
            if time.monotonic() > deadline:
                raise ClusterError(f"the cluster of profile {self.name} has yet to stop")
            time.sleep(0.02)


def _try_to_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
