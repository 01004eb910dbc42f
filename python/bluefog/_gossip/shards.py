"""Who carries what under a hierarchical topology, in an exchange that the engine does not shard."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bluefog._group import Group

#: Its multiples spread evenly, and so never fall in step with a schedule's period.
_GOLDEN_RATIO = (5**0.5 + 1) / 2


class Carrier(NamedTuple):
    """One rank's part in such an exchange."""

    #: The ranks in other machines that carry the same shard. There are none if this rank has none.
    peers: list[int]
    shard: int = 0
    shards: int = 1
    #: The other ranks of its machine, if the topology is hierarchical.
    local_ranks: Sequence[int] = ()

    def rows(self, count: int) -> slice:
        """Its shard of so many rows. All are equally long, so the last may end beyond them."""
        each = -(-count // self.shards)
        return slice(self.shard * each, (self.shard + 1) * each)


def carrier(group: Group, neighbours: Iterable[int], round: int) -> Carrier:
    """The part of this rank, whose machine has these neighbours.

    There are as many shards as the smallest machine has ranks, lost ones included. So the two ends
    of an edge agree even if only one has heard of a loss. The shards change hands in each round, so
    that a lost rank does not always keep the same one from crossing.
    """
    members, place = group.machines.members, group.local_ranks.index(group.rank)
    shards = min(map(len, members))
    peers = sorted(members[machine][place] for machine in neighbours if place < shards)
    others = [rank for rank in group.local_ranks if rank != group.rank]
    turn = int(round * _GOLDEN_RATIO % 1 * shards)
    return Carrier(peers, (place + turn) % shards, shards, others)


def has_machines_of_several(group: Group) -> bool:
    """Whether there are several machines, each with several ranks."""
    return group.machines.count > 1 and min(map(len, group.machines.members)) > 1
