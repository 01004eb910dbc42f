"""Bounds a rank's wait for its peer. docs/stragglers.md has the method.

Before a round's exchanges each rank makes two small calls. The first says that it has come. The
second is its vote: whether the peer's first came in time. An edge is used only if both ends vote
for it. A rank waits for a vote only from a peer that has come, and is therefore about to vote.
"""

from collections import Counter, deque
from enum import Enum, auto
from statistics import median_low
from typing import NamedTuple

import numpy as np

from bluefog import _turns
from bluefog._gossip.exchanges import interruptible
from bluefog._gossip.routing import Routing
from bluefog._group import Group
from bluefog._native import Operation, Weights
from bluefog._tensors.numpy import NUMPY
from bluefog.errors import PeerLostError

#: A peer is *slow* once it has been late for so many meetings in a row.
_STRIKES = 2
#: A rank then waits for it only this share of its own step, except at one in so many meetings.
_GRACE, _RETRY = 0.02, 64
#: A rank that is catching up passes through at most so many rounds without waiting.
_MOST_PASSED = 32


class _Note(NamedTuple):
    """What a rank tells its peer in either call."""

    rank: float
    #: In the first call, whether it will wait. In the second, its vote.
    is_willing: float
    #: If it is catching up: its usual step is too long for a peer whose own is shorter than this.
    pace: float = 0.0


class _Outcome(Enum):
    MET = auto()
    #: The peer has not come in time.
    GAVE_UP = auto()
    #: The peer had stopped waiting, and gone on.
    MISSED = auto()
    #: The round has no peer for this rank, or one that has passed through it to catch up.
    IDLE = auto()


class Meetings:
    def __init__(self, group: Group, name: str, routing: Routing) -> None:
        self._group, self._name, self._routing = group, name, routing
        #: Calls match by their count under a name. So the names change when the rounds start anew.
        self._series = 0
        self.forget_round()

    def forget_round(self) -> None:
        """The round has been set, perhaps to another on each rank. All ranks call this."""
        #: When the last `hold` ended, and the times between the last few.
        self._left: float | None = None
        self._steps: deque[float] = deque(maxlen=3)
        #: For each peer, the meetings since the last one for which it was in time.
        self._strikes: Counter[int] = Counter()
        #: The steps since this rank last met anyone.
        self._alone = 0

    def hold(self, round: int, max_wait: float) -> int:
        """Tell the routing whom to leave out. Returns the round, which is a later one if the peers
        have gone on without this rank."""
        self._routing.check_may_skip()
        if self._left is None:
            places = self._group.allgather_object((round, self._series), f"{self._name}.round")
            round, self._series = max(it[0] for it in places), max(it[1] for it in places) + 1
        else:
            self._steps.append(_turns.now() - self._left)
        peers, step = self._peers(round), median_low(self._steps or [0])
        is_slow = any(n >= _STRIKES and n % _RETRY for n in map(self._strikes.__getitem__, peers))
        outcome = self._meet(peers, min(_GRACE * step, max_wait) if is_slow else max_wait, step, 0)
        if outcome is _Outcome.MISSED:
            round, outcome = self._catch_up(round, set(peers), max_wait, step)
        self._left, self._alone = _turns.now(), 0 if outcome is _Outcome.MET else self._alone + 1
        return round

    def _catch_up(
        self, round: int, ahead: set[int], max_wait: float, step: float
    ) -> tuple[int, _Outcome]:
        """Skip to the first round that a peer who is `ahead` has yet to reach. Other peers are not
        waited for: two slow ranks would find each other, and never mix with the rest again."""
        passed = 0
        while True:
            round += 1
            self._group.update_view()
            peers = self._peers(round)
            waits = passed >= _MOST_PASSED or not ahead.isdisjoint(peers)
            seconds = max_wait + step * (1 + passed) if waits else None
            outcome = self._meet(peers, seconds, step, step - max_wait)
            if outcome is _Outcome.MISSED:
                ahead, passed = ahead.union(peers), 0
            elif outcome is _Outcome.MET or waits:
                return round, outcome
            else:
                passed += 1

    def _peers(self, round: int) -> list[int]:
        self._routing.skipped = set()
        return self._routing.carrier(round).peers

    def _meet(self, peers: list[int], seconds: float | None, step: float, pace: float) -> _Outcome:
        """One round's two calls. Without `seconds`, this rank is only passing through."""
        rank = self._group.rank
        notes = self._swap("comes", peers, _Note(rank, seconds is not None, pace), seconds or 0)
        has_come = notes is not None and len(notes) == len(peers)
        votes = self._swap("votes", peers, _Note(rank, has_come), None if has_come else 0)
        met = {peer for peer, vote in (votes or {}).items() if has_come and vote.is_willing}
        self._routing.skipped = set(peers) - met
        if notes is None:
            self._strikes.update(peers if seconds is not None else ())
            return _Outcome.GAVE_UP
        passing = {peer for peer, note in notes.items() if not note.is_willing}
        for peer in notes.keys() - passing:
            self._strikes[peer] = self._strikes[peer] + 1 if notes[peer].pace > step else 0
        if met:
            return _Outcome.MET
        # A rank that all its peers keep passing is behind them too.
        excused = {*self._group.job.draining(), *(passing if self._alone < _STRIKES else ())}
        return _Outcome.IDLE if excused.issuperset(peers) else _Outcome.MISSED

    def _swap(
        self, what: str, peers: list[int], note: _Note, seconds: float | None
    ) -> dict[int, _Note] | None:
        """The notes of the peers that are not absent, or None unless all come within so long."""
        own, *theirs = notes = np.array([note] * (1 + len(peers)), np.float64)
        ends, views = [(peer, 1.0) for peer in peers], [NUMPY.view(it, True) for it in theirs]
        edges = Weights(1.0, ends, ends, [])
        swap = Operation.neighbor_swap(NUMPY.view(own, True), views, edges, False)
        call = self._group.job.start(swap, f"{self._name}.{what}{self._series}", True)
        with interruptible([call]):
            if seconds is not None and not _turns.wait_until(call.poll, seconds):
                call.withdraw()
                return None
            try:
                call.wait()
            except PeerLostError as error:
                raise PeerLostError(
                    f"{error}; under max_wait the ranks end at different times, so all must call "
                    "bf.join() after the loop"
                ) from None
        # For an absent peer, a swap gives a rank its own note.
        return {int(it[0]): _Note(*it) for it in notes.tolist() if it[0] != note.rank}
