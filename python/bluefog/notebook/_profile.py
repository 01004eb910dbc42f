"""A cluster's files in an IPython profile: its lock, its command socket and the clients' file.

Commands go through the socket. We never signal a process id from a file, since that id may have
been reused.
"""

import fcntl
import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

        self.name, self._cluster = name, f"the cluster of profile {name}"
        self._folder = Path(get_ipython_dir(), f"profile_{name}", "security")
        #: What `ipyparallel.Client(profile=...)` reads.
        self.client_file = self._folder / "ipcontroller-client.json"
        #: A running cluster keeps this file locked, and writes the name of its host in it.
        self._lock = self._folder / "ibfrun.lock"
        self._socket = self._folder / "ibfrun.socket"

    @contextmanager
    def _address(self) -> Iterator[str]:
        """A short name for the socket, whose path may exceed the 108 bytes of a Unix address."""
        folder = os.open(self._folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self._socket.name}"
        finally:
            os.close(folder)

    @contextmanager
    def occupy(self) -> Iterator[socket.socket]:
        """Makes the caller this profile's only cluster. Yields the listening command socket."""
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
                self._remove_files()
                with self._address() as address:
                    listener.bind(address)
                listener.listen()
                yield listener
            finally:
                self._remove_files()
                fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may share the file.

    def _remove_files(self) -> None:
        for path in (self._socket, self.client_file):
            path.unlink(missing_ok=True)

    def ask(self, command: str, timeout: float) -> dict[str, Any]:
        """Has the cluster carry out `status`, `restart` or `stop`, and returns its status."""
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
                    f"{self._cluster} has not answered in {timeout:g} s; "
                    "is its `ibfrun start` suspended?"
                ) from None
        if not line:
            raise self._unreachable()
        return dict(json.loads(line))

    def _unreachable(self) -> ClusterError:
        with suppress(FileNotFoundError), self._lock.open("r+") as lock:
            if (host := lock.read()) != socket.gethostname() and not _try_to_lock(lock.fileno()):
                return ClusterError(f"{self._cluster} is on {host}; ask it there")
        return NotRunningError(f"profile {self.name} has no cluster")


def _try_to_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
