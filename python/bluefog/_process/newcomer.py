"""How a process gets a rank in a job that is running already, and comes back after an eviction."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from bluefog import _native
from bluefog._caller import warn
from bluefog._process.rank_lock import is_spawned_child_starting
from bluefog._process.rendezvous import addresses_of

#: In the new run of an evicted process, this variable has the job's addresses.
REJOIN = "BLUEFOG_REJOIN"
#: Seconds between two requests for a rank.
_PAUSE = 0.5
#: For how many seconds a new rank waits for a job that is choosing a leader, or starting.
_PATIENCE = 10
#: A job whose ports have all refused for so many seconds has ended. A firewall can refuse too.
_REFUSED = 30
#: The program may go elsewhere before it calls `init`, but the path of its script starts here.
_START_DIRECTORY = "/"
with suppress(OSError):
    _START_DIRECTORY = os.getcwd()


def exit_as_too_late() -> NoReturn:
    print("bluefog: the job has ended, so this process has nothing to join", file=sys.stderr)
    raise SystemExit(0)


class JobFound(Exception):
    """Ends the wait for the other founders of a job, since the job is running."""

    def __init__(self, reservation: _native.Reservation | None) -> None:
        self.reservation = reservation


class RunningJob:
    """A job that may be running at these hosts and ports."""

    def __init__(self, contacts: Sequence[tuple[str, int]], secret: bytes) -> None:
        self._contacts, self._secret, self._next_look = list(dict.fromkeys(contacts)), secret, 0.0

    def _ask(self) -> _native.Reservation:
        # A name may stand for many pods, which come and go.
        addresses = []
        for host, port in self._contacts:
            with suppress(socket.gaierror):
                addresses += [(address, port) for address in addresses_of(host)]
        if not addresses:
            raise ConnectionError("the host's name is unknown")
        return _native.Reservation.ask(addresses, self._secret) or exit_as_too_late()

    def reserve(self, timeout: float, is_returning: bool) -> _native.Reservation:
        """Get a rank. A process that `is_returning` waits out a partition, and the eviction of the
        process that it replaces. Any other is refused soon."""
        if is_spawned_child_starting():
            raise RuntimeError(
                "bf.init() was called in a child process, which would join the job too; "
                'call it under `if __name__ == "__main__":`'
            )
        if not self._secret:
            raise RuntimeError("cannot join a job without its secret; set BLUEFOG_SECRET")
        where = ", ".join(f"{host} port {port}" for host, port in self._contacts[:3])
        start = last_hope = time.monotonic()
        has_warned = False
        while True:
            try:
                return self._ask()
            except (ConnectionError, BlockingIOError, RuntimeError) as error:
                waited = time.monotonic() - start
                is_passing = isinstance(error, OSError if is_returning else ConnectionError)
                if not isinstance(error, ConnectionRefusedError):
                    last_hope = time.monotonic()
                is_passing &= time.monotonic() < last_hope + _REFUSED
                if not is_passing or waited > (timeout if is_returning else _PATIENCE):
                    raise RuntimeError(f"cannot join the job at {where}: {error}") from None
                if waited > 2 * _REFUSED and not has_warned:
                    has_warned = True
                    warn(f"still waiting to join the job at {where}: {error}")
            time.sleep(_PAUSE)

    def look(self) -> None:
        """Raise `JobFound` if the job answers. Call it as often as you like."""
        if time.monotonic() >= self._next_look:
            try:
                raise JobFound(self._ask())
            except BlockingIOError:
                raise JobFound(None) from None
            except ConnectionError:
                self._next_look = time.monotonic() + 2 * _PAUSE


def allow_rerun(members: _native.Members, secret: bytes) -> None:
    """Let this process start its program again after an eviction, if a command line gives that."""
    module = sys.modules.get("multiprocessing")
    is_typed = hasattr(sys, "ps1") or sys.argv[:1] in ([""], ["-"]) or "ipykernel" in sys.modules
    if not (is_typed or (module and module.parent_process())):
        environment = os.environ | {"BLUEFOG_SECRET": os.fsdecode(secret)}
        command = [sys.executable, *sys.orig_argv[1:]]
        members.set_rerun(command, _START_DIRECTORY, list(environment.items()), REJOIN)
