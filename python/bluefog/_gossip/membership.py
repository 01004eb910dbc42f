"""Lets all ranks restart an algorithm's state in the same round, after the members have changed.

Ranks hear of a death or a `join` in different steps. A rank cannot reset zero-sum state as soon as
it hears, since its peers would go on mixing their old state with it. So every few rounds the ranks
compare their views (their lists of members) in a small allgather, and all act on the same result.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from bluefog._caller import warn
from bluefog._group import Group

#: The rounds from one check to the next.
INTERVAL = 16


@dataclass
class MembershipCheck:
    #: The last check's result: how many ranks took part, and the sum of their views' numbers.
    result: tuple[int, int] | None = None
    #: Whether this rank has its own reason to restart, such as an exchange that failed.
    asks_restart: bool = False
    #: Whether the next round makes a check in any case: the first, or the first after a load.
    is_due: bool = True

    def must_restart(self, group: Group, name: str, round: int, shared: dict[str, object]) -> bool:
        """Collective. True if the members have changed, a rank asks, or `shared` differs."""
        if not self.is_due and round % INTERVAL:
            return False
        row = [group.view.number, self.asks_restart, zlib.crc32(repr(shared).encode())]
        views, requests, digests = group.allgather(np.array([row]), f"{name}.regroup").T
        last, self.result, self.is_due = self.result, (len(views), int(views.sum())), False
        # State built on values that differed is wrong even if they have come to agree.
        self.asks_restart = bool(np.any(digests != digests[0]))
        if self.asks_restart:
            warn(
                f"the ranks' {' or '.join(shared)} differ, so the algorithm starts afresh every "
                f"{INTERVAL} exchanges; give all ranks the same"
            )
        return self.result != last or bool(requests.any()) or self.asks_restart
