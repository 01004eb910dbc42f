"""Keeps the engines in step when a cell fails on one of them.

That engine aborts the job's calls, so that no peer waits for it. Calls then raise on every engine
until it resumes, which it does at its first cell that comes after the failed one. When an engine
hears of the failure, it may have finished that cell, be in it, or not have begun it. The engines'
requests for one cell share no id, so an engine compares their message numbers and their code.
"""

import json
from typing import NamedTuple

from bluefog._group import Group


class Cell(NamedTuple):
    """A client's request that one engine run a cell."""

    client: str
    #: A client numbers its messages, and sends those of one cell in order of rank.
    number: int
    #: A hash of the code.
    digest: int
    rank: int

    def is_copy_of(self, other: "Cell") -> bool:
        """Whether this may be the same cell as `other`, sent afterwards to a higher rank."""
        is_near = 0 < self.number - other.number <= self.rank - other.rank
        return is_near and (self.client, self.digest) == (other.client, other.digest)

    def follows(self, other: "Cell", previous: "Cell | None") -> bool:
        """Whether this was sent after the cell `other`. `previous` is this engine's last cell."""
        if self.is_copy_of(other):
            # If this engine has had its copy already, the user is running the same code again.
            return previous is not None and previous.is_copy_of(other)
        return self.client != other.client or self.number > other.number


def _failed(notes: list[str]) -> list[Cell]:
    """The note of each abort is the cell that failed."""
    return [Cell(*json.loads(note)) for note in notes]


class CellTracker:
    """Aborts and resumes the calls of one engine, as its cells fail and begin."""

    def __init__(self, group: Group) -> None:
        self._group, self._job = group, group.job
        self._current: Cell | None = None
        self._previous: Cell | None = None

    def _try_to_resume(self) -> bool:
        """Resumes if all the failures were in earlier cells. Returns whether calls work now."""
        assert self._current
        while notes := self._job.aborts():
            if not all(self._current.follows(cell, self._previous) for cell in _failed(notes)):
                return False
            self._group.resume(notes)
        return True

    def check_last_cell(self) -> None:
        """Call this between cells. If this engine hears only now that an earlier cell has failed,
        it fails its last cell too: the engine that is behind would wait in that cell alone."""
        last = self._current
        if last and {cell.client for cell in _failed(self._job.aborts())} == {last.client}:
            self.fail("it had run this cell when it heard that an earlier one had failed")

    def begin(self, cell: Cell) -> None:
        self.check_last_cell()
        self._previous, self._current = self._current, cell
        self._try_to_resume()

    def fail(self, reason: str) -> None:
        # If an earlier cell's failure has cut this one short, the engine that failed first will
        # still run this one, so it needs an abort of its own.
        if self._try_to_resume():
            self._job.abort(
                reason.encode(errors="backslashreplace").decode(), json.dumps(self._current)
            )
