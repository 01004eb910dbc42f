"""Runs each stage of a save or a load so that it fails on all ranks or on none.

A rank may die at any point, and the others then go on without it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from bluefog._group import Group

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. Every rank raises it, and the next call works."""


class _Report(NamedTuple):
    rank: int
    operation: str
    value: Any
    failure: str | None


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


class Collective:
    """The ranks in one call. Each method is collective, and ends with all knowing the outcome."""

    def __init__(self, group: Group, operation: str) -> None:
        self.group, self.rank, self._operation = group, group.rank, operation
        #: The ranks that took part in the last stage, ascending.
        self.ranks: list[int] = []

    def gather(self, action: Callable[[], T]) -> dict[int, T]:
        """Run `action` everywhere. Gives the results, by rank."""
        value, cause = None, None
        try:
            value = action()
        except Exception as error:
            cause = error
        failure = None if cause is None else _described(cause)
        reports = self.group.allgather_object(_Report(self.rank, self._operation, value, failure))
        self.ranks = [report.rank for report in reports]
        for report in reports:
            if report.operation != reports[0].operation:
                raise CheckpointError(
                    f"rank {reports[0].rank} called {reports[0].operation}, "
                    f"but rank {report.rank} called {report.operation}"
                )
        if failed := [report for report in reports if report.failure is not None]:
            more = f" (and {len(failed) - 1} more)" * (len(failed) > 1)
            raise CheckpointError(
                f"{self._operation} failed on rank {failed[0].rank}{more}: {failed[0].failure}"
            ) from cause
        return {report.rank: report.value for report in reports}

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` everywhere. Gives this rank's result, which does not travel."""
        results: list[T] = []
        self.gather(lambda: results.append(action()))
        return results[0]

    def lowest(self, action: Callable[[], T]) -> T:
        """Run `action` on the lowest rank, and give all its result. If that rank vanishes the next
        takes over, so `action` must be safe to repeat from any point."""
        while True:
            # The job may have gone on without this rank, and be saving to the same folder.
            if self.group.members:
                self.group.members.confirm()
            chosen = self.ranks[0]
            results: dict[int, Any] = self.gather(action if self.rank == chosen else lambda: None)
            if chosen in results:
                result: T = results[chosen]
                return result
