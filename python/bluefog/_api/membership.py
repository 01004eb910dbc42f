"""Ranks that run out of data, and ranks that die."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from bluefog._api.objects import gather_by_rank
from bluefog._native import Operation
from bluefog._session import current
from bluefog.errors import PeerLostError

__all__ = ["alive_ranks", "join", "on_rank_lost"]

Callback = TypeVar("Callback", bound=Callable[[list[int]], object])


class Reunion(Protocol):
    """Brings some of the ranks' state back in step after `join`."""

    def describe(self) -> Any:
        """This rank's part of what `restore` gets."""

    def restore(self, descriptions: dict[int, Any]) -> None:
        """Collective."""


#: By a name that is the same on every rank.
reunions: dict[str, Reunion] = {}


def join() -> int:
    """Wait, without holding the others up, until every rank has run out of data and called this.

    Meanwhile this rank's edges drop out, their weight going to each receiver's own tensor, and
    collectives run over the ranks that still work. Afterwards all ranks work together again, and
    their optimizers are at the same place in their schedules.

    Returns:
        The last rank to join: the one that has made the most calls, or else the latest of those.
    """
    session = current()
    last = int(np.asarray(session.job.run(Operation.join(), None)).view(np.uint64)[0])
    everyone = gather_by_rank({name: reunion.describe() for name, reunion in reunions.items()})
    if early := [rank for rank in session.job.joined() if rank not in everyone]:
        raise PeerLostError(
            f"join on rank {session.rank}: rank {early[0]} was interrupted in it, and has "
            "called it again; shutdown() and init() on all ranks bring them back in step"
        )
    for name, reunion in sorted(reunions.items()):
        if all(name in theirs for theirs in everyone.values()):
            reunion.restore({rank: theirs[name] for rank, theirs in everyone.items()})
    return last


def alive_ranks() -> list[int]:
    """The ranks that have not been lost, ascending. It shrinks only under `bfrun --min-np`."""
    session = current()
    session.take_losses()
    return session.alive_ranks()


def on_rank_lost(callback: Callback) -> Callback:
    """Have `callback(alive_ranks)` run after each loss, to share out the data again, for example.

    It runs on the program's own thread, at the end of a call or of an optimizer's step. Ranks may
    hear of a loss one step apart, so it must not communicate. This works as a decorator too.
    """
    if not callable(callback):
        raise TypeError(f"expected a function of the living ranks, not {type(callback).__name__}")
    current().on_loss.append(callback)
    return callback
