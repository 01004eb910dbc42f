"""Groups of some of the job's ranks. Each has its own numbering, graph, windows and calls."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex, TypeVar, cast

from bluefog import _native
from bluefog._arguments import as_ranks
from bluefog._group.base import GroupState

G = TypeVar("G", bound="Subgroups")


class GroupOfOthers:
    """What `new_group` gives a rank that is not in the group. None would mean all ranks."""

    def __init__(self, ranks: list[int], rank: int) -> None:
        self.ranks, self._rank = ranks, rank

    def refuse(self) -> NoReturn:
        raise ValueError(
            f"rank {self._rank} is not in the group of ranks {self.ranks}; "
            "use it only where `bf.rank() in group.ranks`"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()


class Subgroups(GroupState):
    def __init__(self, job: _native.Job) -> None:
        super().__init__(job)
        #: How many subgroups the program has made, by the generation and the ranks.
        self._made: Counter[tuple[int, tuple[int, ...]]] = Counter()

    def new_group(self: G, ranks: Iterable[SupportsIndex]) -> G:
        """A group of these ranks, to pass as `group=`. It numbers them from 0, in ascending order.

        Its calls never meet those of another group, and it has a graph and windows of its own.
        This call is local. Each of the ranks makes it; others may too, but can then only read the
        result's `ranks`. Groups with the same ranks match in the order in which they are made.

        Raises:
            RuntimeError: In a job that takes newcomers, who could not get a group's state.
        """
        chosen = sorted(as_ranks(ranks, self.size, "ranks"))
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"a group needs at least one rank, and each only once, not {chosen}")
        if isinstance(self.parent, Subgroups):
            return cast(G, self.parent.new_group([self.ranks[rank] for rank in chosen]))
        self._made[self.generation, tuple(chosen)] += 1
        return self.subgroup(
            chosen, self.generation << 32 | self._made[self.generation, tuple(chosen)]
        )

    def subgroup(self: G, ranks: list[int], number: int = 0) -> G:
        """The subgroup with that key, which is made on first use. Number 0 is the library's own."""
        if self.may_grow:
            raise RuntimeError(
                "a job that takes newcomers cannot have groups or sharded models, since a newcomer "
                "could not get their state; leave out --max-np, --port and --respawn"
            )
        key = tuple(ranks), number
        if known := next((it for it in self.subgroups if it.key == key), None):
            return cast(G, known)
        if (job := self.job.subgroup(ranks, number)) is None:
            return cast(G, GroupOfOthers(ranks, self.rank))
        group = type(self)(job)
        group.parent, group.key, group.generation = self, key, self.generation
        group.open(self.settings, self.timeline)
        self.subgroups.append(group)
        return group
