"""Shares an endless stream of samples among ranks that come and go, so that none is skipped.

A sample's *position* counts from the start of the first epoch. The ranks take turns at a common
queue: first the *backlog*, which earlier ranks have left undone, and then all from the *cursor* on.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Counts(NamedTuple):
    """How far a rank has come in its share of a plan."""

    trained: int = 0
    #: This includes the samples that its loader has fetched ahead.
    drawn: int = 0


@dataclass(frozen=True)
class Plan:
    """Each rank's share, until the members next change."""

    cursor: int = 0
    backlog: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    #: What each rank's loader had fetched ahead when the plan was made. Its share begins with that.
    held: dict[int, list[int]] = field(default_factory=dict)
    #: Tells which plan a lost rank's count belongs to.
    number: int = field(default=0, compare=False)

    def position(self, rank: int, count: int) -> int:
        """Of the sample that comes after `count` others in the rank's share."""
        if count < len(held := self.held.get(rank, ())):
            return held[count]
        place = (count - len(held)) * len(self.ranks) + self.ranks.index(rank)
        beyond = place - len(self.backlog)
        return self.backlog[place] if beyond < 0 else self.cursor + beyond

    def successor(self, counts: Mapping[int, Counts], ranks: list[int]) -> Plan:
        """A plan for `ranks` that has all the samples which have not been trained on."""
        starts = {rank: len(self.held.get(rank, ())) for rank in self.ranks}
        turns = max([0, *(counts.get(rank, Counts()).drawn - starts[rank] for rank in self.ranks)])
        held: dict[int, list[int]] = {}
        undone = []
        for rank in self.ranks:
            trained, drawn = counts.get(rank, Counts())
            rest = [self.position(rank, count) for count in range(trained, starts[rank] + turns)]
            kept = drawn - trained if rank in ranks else 0
            held |= {rank: rest[:kept]} if kept else {}
            undone += rest[kept:]
        taken = turns * len(self.ranks)
        cursor = self.cursor + max(taken - len(self.backlog), 0)
        return Plan(cursor, sorted(undone) + self.backlog[taken:], ranks, held, self.number + 1)
