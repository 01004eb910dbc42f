"""In a simulation the ranks are threads that take turns. This is how one gives up its turn.

Outside a simulation, `pause` and `begin_step` do nothing.
"""

from contextvars import ContextVar
from typing import Protocol


class Player(Protocol):
    """A simulated rank."""

    def pause(self, seconds: float) -> bool:
        """Let others run, for this long and until the call that this rank waits for has ended.
        Returns true if no rank can go on, so that the call never would."""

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
