"""Refuses a loop that freezes and unfreezes (*thaws*) parameters in time with the schedule.

A frozen parameter is not mixed. One that is thawed in every second step of a schedule of two rounds
would meet the same peer for ever.
"""

from collections import defaultdict

from torch import Tensor

from bluefog._gossip.routing import Routing
from bluefog.torch._step.parameter_set import ParameterSet
from bluefog.torch._step.step import Step

#: How many times a parameter is thawed, for each round of the schedule, before it is checked.
_PATIENCE = 16


class Thaws:
    """Records in which rounds of the schedule each repeatedly thawed parameter has been mixed."""

    def __init__(self, parameters: ParameterSet, routing: Routing) -> None:
        self._routing = routing
        self._name_of = parameters.name_of
        self._last: set[int] | None = None
        self._counts: defaultdict[Tensor, int] = defaultdict(int)
        self._rounds: defaultdict[Tensor, set[int]] = defaultdict(set)

    def check(self, step: Step) -> None:
        """For a step that exchanges."""
        routing, parameters = self._routing, step.trainable()
        last, self._last = self._last, set(map(id, parameters))
        if last is None or (last == self._last and not self._counts):
            return
        follows_schedule = routing.is_between_neighbours and not routing.has_weights
        if not follows_schedule or not (period := step.topology.period):
            return
        for p in parameters:
            self._counts[p] += id(p) not in last
            self._rounds[p].add(step.round % period)
            if self._counts[p] >= _PATIENCE * period and len(self._rounds[p]) < period:
                raise ValueError(
                    f"{self._name_of(p)} is frozen in time with the topology, so it "
                    f"is mixed in only {len(self._rounds[p])} of its {period} rounds and never "
                    "meets some ranks; give each part of the model an optimizer of its own, or "
                    "pass a static topology"
                )
