"""When a cell fails on one engine, the calls of all fail until that cell is over.

The other engines may have finished the cell, be in it, or not have begun it, and each got its own
message for it. So an engine tells from the messages' numbers whether a cell follows a failed one.
"""

import json
from typing import NamedTuple

from bluefog._group import Group


class Cell(NamedTuple):
    """A client's request to one engine."""

    client: str
    #: A client numbers its messages, and sends those of one cell in order of rank.
    number: int
    #: A hash of the code.
    digest: int
    rank: int

    def is_twin_of(self, other: "Cell") -> bool:
        """Whether this may be the same cell as `other`, sent afterwards to a higher rank."""
        is_near = 0 < self.number - other.number <= self.rank - other.rank
        return is_near and (self.client, self.digest) == (other.client, other.digest)

    def follows(self, other: "Cell", previous: "Cell | None") -> bool:
        """`previous` is what this engine ran before."""
        if self.is_twin_of(other):
            return previous is not None and previous.is_twin_of(other)
        return self.client != other.client or self.number > other.number


def _failed(notes: list[str]) -> list[Cell]:
    return [Cell(*json.loads(note)) for note in notes]


class Cells:
    """The cells of one engine."""

    def __init__(self, group: Group) -> None:
        self._group, self._job = group, group.job
        self._current: Cell | None = None
        self._previous: Cell | None = None

    def _catch_up(self) -> bool:
        """Resume, if all the failures were in earlier cells. Returns whether calls work now."""
        assert self._current
        while notes := self._job.aborts():
            if not all(self._current.follows(cell, self._previous) for cell in _failed(notes)):
                return False
            self._group.resume(notes)
        return True

    def check_the_last(self) -> None:
        """Between cells. If an earlier one has failed, the culprit would run the last alone."""
        last = self._current
        if last and {cell.client for cell in _failed(self._job.aborts())} == {last.client}:
            self.fail("it had run this cell when it heard that an earlier one had failed")

    def begin(self, cell: Cell) -> None:
        self.check_the_last()
        self._previous, self._current = self._current, cell
        self._catch_up()

    def fail(self, reason: str) -> None:
        # If an earlier cell's failure has cut this one short, the culprit has yet to hear of that.
        if self._catch_up():
            self._job.abort(
                reason.encode(errors="backslashreplace").decode(), json.dumps(self._current)
            )
