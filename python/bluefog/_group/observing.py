"""Watching a group at work: its members, its counters, and the program's timeline activities."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from bluefog import _turns
from bluefog._group.base import GroupState

Callback = TypeVar("Callback", bound=Callable[[list[int]], object])


def _text(name: object) -> str:
    return str(name).encode(errors="backslashreplace").decode()


class Observing(GroupState):
    def alive_ranks(self) -> list[int]:
        """The ranks that are in the job now, ascending. They change only under `--min-np`.

        A newcomer gets the members and then itself, so that it never takes itself for the first.
        """
        _turns.pause()
        self.update_view()
        if self.may_grow and self.members and self.members.is_newcomer:
            return [*self.members.ranks, self.rank]
        return self.view.members

    def on_rank_lost(self, callback: Callback) -> Callback:
        """Have `callback(alive_ranks)` run whenever ranks have gone or come.

        It runs on the program's own thread, at the end of a call or of an optimizer's step. Ranks
        may hear of a loss one step apart, so it must not communicate. This works as a decorator
        too.
        """
        if not callable(callback):
            raise TypeError(
                f"expected a function of the living ranks, not {type(callback).__name__}"
            )
        self.on_loss.append(callback)
        return callback

    def stats(self) -> dict[str, float]:
        """This rank's counters since the first `init` of its process, as plain numbers.

        This does not communicate, and needs no timeline. Bytes are as for `bytes_sent`.

        Returns:
            A new dict. It has `calls`, `ranks_lost`, `ranks_joined`, `bytes/sent` and
            `bytes/received`, and the time as `seconds/computing`, `seconds/transferring` and
            `seconds/waiting`. For each rank R that this one has exchanged with, it has
            `bytes_to/R`, `bytes_from/R` and `seconds_waiting_for/R`. `consensus_distance` is that
            function's latest result, if any.
        """
        counters = self.job.stats()
        if self.consensus_distance is not None:
            counters["consensus_distance"] = self.consensus_distance
        return counters

    def bytes_sent(self) -> int:
        """How many bytes of data this process has sent to other ranks, as compressed.

        That covers all operations and links. It leaves out headers, of some tens of bytes a
        message.
        """
        return int(self.stats()["bytes/sent"])

    def timeline_start_activity(self, tensor_name: str, activity_name: str) -> bool:
        """Begin an activity. Returns false if no timeline is being written."""
        if self.timeline is None:
            return False
        span = self.timeline.begin(_text(activity_name), _text(tensor_name))
        self.activities.setdefault(tensor_name, []).append(span)
        return True

    def timeline_end_activity(self, tensor_name: str) -> bool:
        """End the latest activity of `tensor_name`. Returns false if it has none."""
        activities = self.activities
        if tensor_name not in activities:
            return False
        activities[tensor_name].pop().end()
        if not activities[tensor_name]:
            del activities[tensor_name]
        return True

    @contextmanager
    def timeline_context(self, tensor_name: str, activity_name: str) -> Iterator[None]:
        """Record the block as an activity in the timeline."""
        self.timeline_start_activity(tensor_name, activity_name)
        try:
            yield
        finally:
            self.timeline_end_activity(tensor_name)

    def note_consensus_distance(self, distance: float) -> None:
        self.consensus_distance = distance
        if self.timeline:
            self.timeline.note_consensus_distance(distance)
