"""Lets only one process join the job as each rank.

A rank's children inherit the variables that name it. One that joined too would crash the job, or
wait for ever.
"""

import atexit
import errno
import hashlib
import os
import signal
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress

from bluefog._process.launch import Launch

#: Together they name one rank of a job under bfrun or MPI.
_VARIABLES = (
    "BLUEFOG_CONTROL",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMIX_SERVER_URI",
)
_is_locked = False


def lock_rank(launch: Launch | None, environment: Mapping[str, str]) -> None:
    """Become this rank's process, or raise `RuntimeError` if another is."""
    global _is_locked
    named = sorted(item for item in environment.items() if item[0].startswith(_VARIABLES))
    if _is_locked or not (launch.master or launch.is_on_one_host if launch else named):
        return
    number = environment.get("OMPI_COMM_WORLD_RANK") or environment.get("PMIX_RANK")
    rank = launch.rank if launch else number
    identity = (os.geteuid(), launch) if launch else named
    # The lock is the name of an abstract socket, which needs no folder and ends with the process.
    address = f"\0bluefog-rank-{hashlib.sha256(ascii(identity).encode()).hexdigest()}"
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(address)
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        message = (
            f"bf.init() was called in a second process of rank {rank}; "
            'call it under `if __name__ == "__main__":`. Only one process can join as each rank, '
            "so its children, such as DataLoader workers and subprocesses, cannot"
        )
        if is_spawned_child_starting():
            _end_rank(address, message)
        raise RuntimeError(message) from None
    # Nothing is ever accepted. Listening only lets `_end_rank` ask for this process's id.
    lock.listen()
    # A forked child may outlive the rank, and must not keep its successor out.
    os.register_at_fork(after_in_child=lock.close)
    atexit.register(lock.detach)
    _is_locked = True


def is_spawned_child_starting() -> bool:
    """Whether `multiprocessing` is importing the main script again, in a child."""
    module = sys.modules.get("multiprocessing")
    return bool(module and getattr(module.current_process(), "_inheriting", False))


def _end_rank(address: str, message: str) -> None:
    """Kill the rank's own process, which could wait for ever for this child that fails to start.

    A `Pool` replaces such a worker without end, and `Process.start` blocks if the arguments, such
    as a DataLoader's dataset, do not fit in a pipe.
    """
    print(
        f"RuntimeError: {message}. The rank is killed, since it could wait for this one for ever.",
        file=sys.stderr,
        flush=True,
    )
    # Another worker may have been first.
    with suppress(ConnectionError, ProcessLookupError), socket.socket(socket.AF_UNIX) as probe:
        probe.connect(address)
        credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        # The id is 0 if the rank is outside this process's namespace.
        if pid := struct.unpack("3i", credentials)[0]:
            # The program may handle SIGTERM, and go on waiting.
            os.kill(pid, signal.SIGKILL)
