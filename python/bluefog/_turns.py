"""In a simulation the ranks are threads that take turns. This is how one gives up its turn.

Outside a simulation, `pause` and `begin_step` do nothing, and time is the machine's.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol


class Player(Protocol):
    """A simulated rank."""

    def pause(self, seconds: float) -> bool:
        """Let others run, for this long and until the call that this rank waits for has ended.
        Returns true if no rank can go on, so that the call never would."""

    def now(self) -> float:
        """The simulated time."""

    def begin_step(self) -> None:
        """Let the time of a step's computation pass."""


#: The rank that this thread plays.
player: ContextVar[Player | None] = ContextVar("player", default=None)


def pass_turn() -> bool:
    """For a call that waits. The Rust extension calls this function."""
    if (own := player.get()) is None:
        raise RuntimeError(
            "only the thread that runs a simulated rank's program can make its calls"
        )
    return own.pause(0)


def pause(seconds: float = 0) -> None:
    """Also for any query that a program may repeat until a peer has acted."""
    if own := player.get():
        own.pause(seconds)


def begin_step() -> None:
    if own := player.get():
        own.begin_step()


def now() -> float:
    return own.now() if (own := player.get()) else time.monotonic()


def wait_until(test: Callable[[], bool], seconds: float) -> bool:
    """Whether `test` comes true within so long. It is tried less often as time goes on."""
    own, start = player.get(), now()
    while not test():
        if (waited := now() - start) >= seconds:
            return False
        if own:
            own.pause(min(max(waited / 16, seconds / 256), seconds - waited))
        else:
            time.sleep(min(max(waited / 16, 5e-5), 1e-3, seconds - waited))
    return True
