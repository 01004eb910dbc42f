"""Who carries what under a hierarchical topology, in an exchange that the engine does not shard."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bluefog._group import Group

#: Its multiples spread evenly, and so never fall in step with a schedule's period.
_GOLDEN_RATIO = (5**0.5 + 1) / 2


class Carrier(NamedTuple):
    """One rank's part in such an exchange. The defaults are those of any other topology."""

    #: The ranks in other machines that carry the same shard. There are none if this rank has none.
    peers: list[int]
    shard: int = 0
    shards: int = 1
    #: How many ranks of each machine carry a shard.
    carriers: int = 1
    #: The other ranks of its machine. None unless the topology is hierarchical.
    local_ranks: Sequence[int] | None = None
    #: The ranks in `join` that have been passed over.
    draining: Sequence[int] = ()

    def rows(self, count: int) -> slice:
        """Its shard of so many rows. All are equally long, so the last may end beyond them."""
        each = -(-count // self.shards)
        return slice(self.shard * each, (self.shard + 1) * each)


def carrier(group: Group, neighbours: Iterable[int], round: int) -> Carrier:
    """The part of this rank, whose machine has these neighbours.

    There are as many shards as the smallest machine has ranks, absent ones included. So a message
    has the same length even if only one end has heard of an absence. Once ranks are absent there
    are fewer carriers than shards, so they take other shards in each round.
    """
    members, draining = group.machines.members, group.job.draining()
    absent = {*group.view.lost, *draining}
    present = [[rank for rank in ranks if rank not in absent] for ranks in members]
    shards, carriers = min(map(len, members)), min(filter(None, map(len, present)))
    place = present[group.machine].index(group.rank)
    peers = [present[it][place] for it in neighbours if present[it] and place < carriers]
    shard = (place + int(round * _GOLDEN_RATIO % 1 * shards)) % shards
    others = [rank for rank in group.local_ranks if rank != group.rank]
    return Carrier(sorted(peers), shard, shards, carriers, others, draining)


def has_machines_of_several(group: Group) -> bool:
    """Whether there are several machines, each with several ranks."""
    return group.machines.count > 1 and min(map(len, group.machines.members)) > 1
