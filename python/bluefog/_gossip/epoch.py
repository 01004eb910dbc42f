"""Keeps corrections adding up to zero over the ranks as members change, with no collective.

When a rank leaves, or loads another's state, they no longer do. The rank that notices zeroes its
correction and increments its *epoch*. Only ranks of the same epoch trade corrections, and a rank
that meets a later epoch zeroes its own and adopts that epoch. So the sum is zero again once the
epoch has spread.
"""

from collections.abc import Iterable

from bluefog._gossip.gossip import Gossip
from bluefog._group import Group


def place_in(group: Group) -> list[int]:
    """This rank, and the ranks over which the corrections add up to zero."""
    return [group.rank, group.size, *group.view.lost]


class Epoch:
    """The methods that return true have moved to a later epoch."""

    def __init__(self, group: Group) -> None:
        self.number, self._view = 0, group.view.number
        #: By how many rounds each peer was ahead when last met; None if it was absent.
        self._leads: dict[int, int | None] = {}

    def follow_job(self, gossip: Gossip) -> bool:
        """Call this before an exchange. It notices a lost rank, or an exchange that has failed."""
        exchanges, view = gossip.exchanges, gossip.group.view.number
        exchanges.settle()
        has_changed = self._view != view or exchanges.has_failed
        self._view, exchanges.has_failed = view, False
        self.number += has_changed
        return has_changed

    def follow_peers(self, numbers: Iterable[int], leads: dict[int, int | None]) -> bool:
        """Call this after an exchange, with each peer's epoch and lead."""
        has_changed = any(self._leads.get(peer, 0) != lead for peer, lead in leads.items())
        self._leads |= leads
        before, self.number = self.number, max([self.number, *numbers]) + has_changed
        return self.number != before
