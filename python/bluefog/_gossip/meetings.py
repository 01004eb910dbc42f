"""Bounds a rank's wait for its peer. docs/stragglers.md has the method.

Before a round's exchanges each rank makes two small calls. The first says that it has come. The
second is its vote: whether the peer's first came in time. An edge is used only if both ends vote
for it. A rank waits for a vote only from a peer that has come, and is therefore about to vote.
"""

from collections import Counter
from enum import Enum, auto

import numpy as np

from bluefog import _turns
from bluefog._gossip.exchanges import interruptible
from bluefog._gossip.routing import Routing
from bluefog._group import Group
from bluefog._native import Operation, Weights
from bluefog._tensors.numpy import NUMPY

#: A peer is *slow* once it has been late for so many meetings in a row.
_STRIKES = 2
#: A rank then waits for it only this share of its own step, except at one in so many meetings.
_GRACE, _RETRY = 0.02, 64
#: A rank that is catching up goes through at most so many rounds in which it has no peer.
_MOST_IDLE = 16
#: Stands for the note of an absent peer.
_ABSENT = -1


class _Outcome(Enum):
    MET = auto()
    #: This rank has stopped waiting.
    GAVE_UP = auto()
    #: The peer had stopped waiting, and gone on.
    MISSED = auto()
    #: The round has no peer for this rank.
    IDLE = auto()


class Meetings:
    def __init__(self, group: Group, name: str, routing: Routing) -> None:
        self._group, self._name, self._routing = group, name, routing
        #: Calls match by their count under a name. So the names change when the rounds start anew.
        self._series = 0
        self.forget_round()

    def forget_round(self) -> None:
        """The round has been set, perhaps to another on each rank. All ranks call this."""
        #: When the last `hold` ended.
        self._left: float | None = None
        #: For each peer, the meetings since the last one for which it was in time.
        self._strikes: Counter[int] = Counter()

    def hold(self, round: int, max_wait: float) -> int:
        """Tell the routing whom to leave out. Returns the round, which is a later one if the peers
        have gone on without this rank."""
        self._routing.check_may_skip()
        if self._left is None:
            places = self._group.allgather_object((round, self._series), f"{self._name}.round")
            round, self._series = max(it[0] for it in places), max(it[1] for it in places) + 1
            self._left = _turns.now()
        step, first, idle = _turns.now() - self._left, round, 0
        while True:
            self._routing.skipped = set()
            peers = self._routing.carrier(round).peers
            if round > first:
                # It has skipped to a round that its peer may need a step or more to reach.
                seconds = max_wait + step * (1 + idle)
            else:
                seconds = (
                    min(_GRACE * step, max_wait) if any(map(self._is_slow, peers)) else max_wait
                )
            outcome = self._meet(peers, seconds, step - max_wait if round > first else 0, step)
            idle += outcome is _Outcome.IDLE
            is_passing = outcome is _Outcome.IDLE and round > first and idle <= _MOST_IDLE
            if outcome is not _Outcome.MISSED and not is_passing:
                self._left = _turns.now()
                return round
            round += 1
            self._group.update_view()

    def _is_slow(self, peer: int) -> bool:
        return self._strikes[peer] >= _STRIKES and self._strikes[peer] % _RETRY != 0

    def _meet(self, peers: list[int], seconds: float, pace: float, step: float) -> _Outcome:
        """`step` is how long this rank has taken since its last meeting. It was too late for any
        peer whose own step is shorter than `pace`."""
        paces = self._swap("comes", peers, max(pace, 0), seconds)
        has_come = paces is not None and _ABSENT not in paces.values()
        votes = self._swap("votes", peers, has_come, None if has_come else 0)
        met = {peer for peer, vote in (votes or {}).items() if has_come and vote == 1}
        self._routing.skipped = set(peers) - met
        if paces is None:
            self._strikes.update(peers)
            return _Outcome.GAVE_UP
        for peer, theirs in paces.items():
            self._strikes[peer] = self._strikes[peer] + 1 if theirs > step else 0
        if met:
            return _Outcome.MET
        return _Outcome.MISSED if set(peers) - set(self._group.job.draining()) else _Outcome.IDLE

    def _swap(
        self, what: str, peers: list[int], number: float, seconds: float | None
    ) -> dict[int, float] | None:
        """The peers' numbers, or None if they have not all come within so long."""
        own, *theirs = np.full((1 + len(peers), 2), [self._group.rank, number], np.float64)
        ends, views = [(peer, 1.0) for peer in peers], [NUMPY.view(it, True) for it in theirs]
        swap = Operation.neighbor_swap(
            NUMPY.view(own, True), views, Weights(1.0, ends, ends, []), False
        )
        call = self._group.job.start(swap, f"{self._name}.{what}{self._series}", True)
        with interruptible([call]):
            if seconds is not None and not _turns.wait_until(call.poll, seconds):
                call.withdraw()
                return None
            call.wait()
        pairs = zip(peers, theirs, strict=True)
        return {peer: float(said) if rank == peer else _ABSENT for peer, (rank, said) in pairs}
