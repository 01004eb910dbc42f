"""Lets all ranks start afresh in the same round, once some have died or joined.

Ranks hear of an absence in different steps. State that must add up to zero over the ranks cannot
be dropped then, since one rank would mix what another has dropped.
"""

import warnings
import zlib
from dataclasses import dataclass

import numpy as np

from bluefog._api.collectives import allgather
from bluefog._session import current

#: The rounds from one census to the next.
INTERVAL = 16


@dataclass
class Census:
    #: How many ranks took part in the last, and how many losses they knew of in all. All ranks
    #: agree on it.
    count: tuple[int, int] | None = None
    #: Whether this rank has its own reason to start afresh.
    is_in_doubt: bool = False
    #: Whether the next round takes one in any case: the first, or the first after a load.
    is_owed: bool = True

    def has_changed(self, name: str, round: int, shared: dict[str, object]) -> bool:
        """Collective. The values of `shared` should be the same on every rank."""
        if not self.is_owed and round % INTERVAL:
            return False
        row = [len(current().lost), self.is_in_doubt, zlib.crc32(repr(shared).encode())]
        losses, doubts, digests = allgather(np.array([row]), f"{name}.regroup").T
        last, self.count, self.is_owed = self.count, (len(losses), int(losses.sum())), False
        # State built on values that differed is wrong even if they have come to agree.
        self.is_in_doubt = bool(np.any(digests != digests[0]))
        if self.is_in_doubt:
            warnings.warn(
                f"the ranks' {' or '.join(shared)} differ, so the algorithm starts afresh every "
                f"{INTERVAL} exchanges; give all ranks the same",
                stacklevel=2,
            )
        return self.count != last or bool(doubts.any()) or self.is_in_doubt
