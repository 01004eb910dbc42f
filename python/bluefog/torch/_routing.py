"""With whom an optimizer exchanges in each round."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING, Any, SupportsFloat

from bluefog import _native
from bluefog._legacy import MACHINE_SPELLINGS, RANK_SPELLINGS, warn_once
from bluefog._native import Operation
from bluefog._neighbourhood import Neighbourhood, Side, WeightMap
from bluefog._session import Session, current
from bluefog.topology import Schedule, one_peer_exponential
from bluefog.torch._exchanges import Route

if TYPE_CHECKING:
    import networkx as nx


class CommunicationType(Enum):
    """The operation by which an optimizer combines."""

    neighbor_allreduce = "neighbor.allreduce"
    hierarchical_neighbor_allreduce = "hierarchical.neighbor.allreduce"
    allreduce = "allreduce"
    empty = "empty"


class Routing:
    """The attributes of an optimizer that choose its edges. Assign them before a forward pass.

    The weights mean what they mean to `neighbor_allreduce` and `hierarchical_neighbor_allreduce`.
    While they are None, the optimizer's topology decides.
    """

    communication_type: CommunicationType = CommunicationType.neighbor_allreduce
    self_weight: SupportsFloat | None = None
    src_weights: WeightMap | None = None
    dst_weights: Side | None = None
    src_machine_weights: WeightMap | None = None
    dst_machine_weights: Side | None = None
    #: Has no effect, since edges are always checked.
    enable_topo_check: bool = False
    #: Makes the ranks of an asynchronous algorithm keep in step. All must choose the same.
    force_barrier: bool = False

    def _set_topology(self, topology: Schedule | nx.Graph | None) -> None:
        size = current().size
        if topology is not None and not isinstance(topology, Schedule):
            topology = Schedule.from_graph(topology)
        if topology is not None and topology.size != size:
            raise ValueError(
                f"the topology has {topology.size} nodes, but the job has {size} ranks"
            )
        self._schedule = topology
        #: For a program that has set no topology anywhere. None means the default static graph.
        self._fallback: Schedule | None = one_peer_exponential(size)
        #: Whichever of them is in use, after so many losses.
        self._rebuilt: tuple[int, _native.Schedule] | None = None

    def _static_topology(self) -> Neighbourhood:
        """For algorithms whose neighbours cannot change."""
        session = current()
        if self._schedule is None:
            return session.topology
        if self._schedule.period != 1:
            raise ValueError(f"this algorithm needs a static graph, not {self._schedule!r}")
        graph = self._schedule._rounds.round(0)
        return session.over_survivors(Neighbourhood(graph, session.rank, "rank", True))

    def _rounds_of(self, schedule: Schedule, lost: list[int]) -> _native.Schedule:
        """Without the lost ranks."""
        if not lost:
            return schedule._rounds
        if self._rebuilt is None or self._rebuilt[0] != len(lost):
            self._rebuilt = len(lost), schedule._rounds.without(lost)
        return self._rebuilt[1]

    def _weights(self, session: Session, round: int) -> _native.Weights:
        assigned = self.self_weight, self.src_weights, self.dst_weights
        schedule = self._schedule or (None if session.chose_topology else self._fallback)
        if schedule is None or any(weights is not None for weights in assigned):
            return session.topology.weights(*assigned)
        graph = self._rounds_of(schedule, session.lost).round(round)
        own, sources, destinations = graph.weights(session.rank)
        return _native.Weights(own, sources, [(rank, 1.0) for rank, _ in destinations], [])

    def _edges(self, round: int) -> object:
        """A value that changes when `_route` does, also if a dict of weights is edited in place."""
        session = current()
        ranks = self.self_weight, self.src_weights, self.dst_weights
        machines = self.src_machine_weights, self.dst_machine_weights
        graphs = session.topology, session.machine_topology
        return round, self.communication_type, repr((ranks, machines)), graphs

    def _route(self, round: int) -> Route | None:
        """None if nothing is to be exchanged."""
        session = current()
        match self.communication_type:
            case CommunicationType.neighbor_allreduce:
                weights = self._weights(session, round)
                per_edge = session.per_edge and self.dst_weights is not None
                return lambda views: Operation.neighbor_allreduce(views, weights, per_edge)
            case CommunicationType.hierarchical_neighbor_allreduce:
                weights = session.machine_weights(
                    self.self_weight, self.src_machine_weights, self.dst_machine_weights
                )
                return lambda views: Operation.hierarchical_neighbor_allreduce(
                    views, weights, session.machines
                )
            case CommunicationType.allreduce:
                return lambda views: Operation.allreduce(views, True, None)
            case CommunicationType.empty:
                return None
        raise not_a_communication_type(self.communication_type)


def not_a_communication_type(value: object) -> TypeError:
    names = ", ".join(kind.name for kind in CommunicationType)
    return TypeError(f"communication_type must be a bf.CommunicationType ({names}), not {value!r}")


def _old_spelling(old: str, new: str) -> property:
    def assign(routing: Routing, value: Any) -> None:
        warn_once(old, new, 3)
        setattr(routing, new, value)

    return property(lambda routing: getattr(routing, new), assign, doc=f"Now called `{new}`.")


for _old, _new in (RANK_SPELLINGS | MACHINE_SPELLINGS).items():
    setattr(Routing, _old, _old_spelling(_old, _new))
