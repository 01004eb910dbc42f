"""Chooses the peers and the weights of each round of a `Gossip`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from bluefog import _native
from bluefog._gossip.routing_options import (
    CommunicationType,
    RoutingOptions,
    not_a_communication_type,
)
from bluefog._gossip.shards import Carrier, carrier, has_machines_of_several
from bluefog._group import Group
from bluefog._group.base import CountedEdges
from bluefog._group.neighbourhood import Edges, Neighbourhood, Side, describe_fixed
from bluefog._native import Operation
from bluefog._tensors.adapter import Views
from bluefog.topology import Schedule, base_k, hierarchical
from bluefog.topology._family import family_of
from bluefog.topology._hierarchical import MachineSchedule

if TYPE_CHECKING:
    import networkx as nx

#: Makes the operation for one bucket.
Route: TypeAlias = Callable[[Views], _native.Operation]


def mean(views: Views) -> Operation:
    """The route to the mean over all ranks."""
    return Operation.allreduce(views, True, None)


def total(views: Views) -> Operation:
    """The route to their sum."""
    return Operation.allreduce(views, False, None)


class Routing:
    """Works out each round's edges. The first of these that the program has given decides: weights
    in the `options`, the `topology`, the group's static graph, and the `default` schedule."""

    def __init__(
        self,
        group: Group,
        options: RoutingOptions | None = None,
        topology: Schedule | nx.Graph | None = None,
        default: Schedule | None = None,
    ) -> None:
        if topology is not None and not isinstance(topology, Schedule):
            topology = Schedule.from_graph(topology)
        whole = "group" if group.parent else "job"
        if isinstance(topology, MachineSchedule):
            if topology.size != (count := group.machines.count):
                raise ValueError(
                    f"the hierarchical topology has {topology.size} nodes, but the {whole} has "
                    f"{count} machine{'s' * (count > 1)}; build it for that number"
                )
        elif topology is not None and topology.size != group.size:
            raise ValueError(
                f"the topology has {topology.size} nodes, but the {whole} has {group.size} ranks; "
                f"build it for {'the size of the group' if group.parent else 'bf.size()'}"
            )
        self.options = RoutingOptions() if options is None else options
        self._group, self._schedule, self._default = group, topology, default
        self._size, self._machines = group.size, group.machines
        #: Whether the default is hierarchical where the machines suit that, and then that schedule.
        self._prefers_machines = False
        self._between_machines: Schedule | None = None
        #: A schedule that an algorithm counts on, and the static graph when that was checked.
        self._fixed: tuple[Schedule, Neighbourhood] | None = None
        #: The schedule last used after a loss, its lost nodes, and its rounds without them.
        self._rebuilt: tuple[Schedule, list[int], _native.Schedule] | None = None
        #: The peers that this round leaves out, or None if no round ever does.
        self.skipped: set[int] | None = None

    def _follow_size(self) -> None:
        """Make the schedules again if the job has grown. It admits no rank that they cannot fit."""
        group = self._group
        if self._machines is group.machines:
            return
        earlier, self._machines = self._machines, group.machines
        if (self._size, earlier.members) == (group.size, group.machines.members):
            return
        self._size = group.size
        self._schedule, self._default = map(self._resized, (self._schedule, self._default))
        if self._prefers_machines:
            self.prefer_machines()
        if self._fixed and self._fixed[1] is group.topology:
            self.fix_topology()

    def _resized(self, schedule: Schedule | None) -> Schedule | None:
        size = self._machines.count if isinstance(schedule, MachineSchedule) else self._size
        return family.build(size) if (family := family_of(schedule)) else schedule

    def prefer_machines(self) -> None:
        """Make the default hierarchical whenever there are several machines with several ranks."""
        self._prefers_machines, count = True, self._group.machines.count
        is_fit = has_machines_of_several(self._group)
        self._between_machines = hierarchical(base_k(count)) if is_fit else None

    def _own_schedule(self) -> Schedule | None:
        """None if the static graph applies."""
        self._follow_size()
        return self._schedule or (
            None if self._group.chose_topology else self._between_machines or self._default
        )

    def topology(self) -> Schedule:
        """The schedule that applies while the program has assigned no weights."""
        return self._own_schedule() or Schedule(_native.Schedule([self._group.topology.native]))

    def digest(self) -> str:
        """A short text that is the same on two ranks if their topologies are."""
        return self.topology().digest()[:12] + " between machines" * self.is_hierarchical

    def describe_topology(self) -> str:
        schedule = self._own_schedule()
        return repr(schedule) if schedule else "the graph of set_topology"

    def describe_family(self) -> str:
        """A text that is the same on two ranks if their topologies will be, at any size."""
        if (schedule := self._own_schedule()) is None:
            return "the graph of set_topology"
        if self._prefers_machines and not self._schedule:
            return "the default for GPUs"
        if family := family_of(schedule):
            return family.name
        return describe_fixed(schedule) + " between machines" * self.is_hierarchical

    @property
    def is_hierarchical(self) -> bool:
        """Whether the nodes of `topology` are machines."""
        return isinstance(self._own_schedule(), MachineSchedule)

    def refuse_hierarchy(self, who: str) -> None:
        """Raise if the program has chosen a hierarchical topology."""
        if isinstance(self._schedule, MachineSchedule):
            raise ValueError(
                f"{who} needs edges between ranks, which a hierarchical topology does not have; "
                "use a topology such as base_k(size()), or the default algorithm uncompressed"
            )

    def fix_topology(self) -> None:
        """From now on, refuse assigned weights and any other topology."""
        self._fixed = self.topology(), self._group.topology

    @property
    def has_weights(self) -> bool:
        it = self.options
        return not (it.self_weight is None and it.src_weights is None and it.dst_weights is None)

    @property
    def is_between_neighbours(self) -> bool:
        return self.options.communication_type is CommunicationType.neighbor_allreduce

    @property
    def counts_per_edge(self) -> bool:
        is_dynamic = self._group.per_edge and self.options.dst_weights is not None
        return is_dynamic or self.skipped is not None

    def fixed_edges(self, round: int) -> tuple[float, Edges, Edges]:
        """After `fix_topology`: the own weight, and the graph's on each edge in and out."""
        self._follow_size()
        assert self._fixed
        (schedule, checked), static = self._fixed, self._group.topology
        if static is not checked and self.topology() == schedule:
            self._fixed = schedule, static
        if self.has_weights or static is not self._fixed[1]:
            raise ValueError(
                "this algorithm or compression counts on the topology that was checked when the "
                "optimizer was built; pass topology=... there, rather than assigning weights or "
                "calling set_topology later"
            )
        own, sources, destinations = self._edges_in(schedule, round)
        if not (skipped := self.skipped):
            return own, sources, destinations
        own += sum(weight for peer, weight in sources if peer in skipped)
        sources, destinations = (
            [it for it in side if it[0] not in skipped] for side in (sources, destinations)
        )
        return own, sources, destinations

    def check_may_skip(self) -> None:
        """Raise unless `skipped` has an effect."""
        if not (self._fixed and self.is_between_neighbours):
            raise ValueError(
                "a bounded wait needs a symmetric topology, and communication_type "
                f"neighbor_allreduce, not {self.options.communication_type.name}"
            )

    def static_graph(self) -> Neighbourhood:
        """For algorithms whose neighbours cannot change."""
        group = self._group
        self.refuse_hierarchy("this algorithm")
        if (schedule := self._own_schedule()) is None or not (self._schedule or schedule.is_static):
            return group.topology
        if not schedule.is_static:
            raise ValueError(f"this algorithm needs a static graph, not {schedule!r}")
        topology = Neighbourhood(schedule.native.round(0), group.rank, "rank", True)
        topology.family = family_of(schedule)
        return group.over_survivors(topology)

    def _edges_in(self, schedule: Schedule, round: int) -> tuple[float, Edges, Edges]:
        """This rank's weight and edges in a round, with the lost ranks left out."""
        if isinstance(schedule, MachineSchedule):
            self.refuse_hierarchy("this algorithm")
            assert self._default
            schedule = self._default
        return self._without(schedule, self._group.view.lost).weights(self._group.rank, round)

    def _without(self, schedule: Schedule, lost: list[int]) -> _native.Schedule:
        if not lost:
            return schedule.native
        if not self._rebuilt or self._rebuilt[:2] != (schedule, lost):
            self._rebuilt = schedule, lost, schedule.native.without(lost)
        return self._rebuilt[2]

    def _machine_weights(self, round: int) -> _native.Weights | None:
        """This machine's edges in a round, if the topology is hierarchical and applies."""
        schedule, group = self._own_schedule(), self._group
        if not isinstance(schedule, MachineSchedule) or self.has_weights:
            return None
        if schedule.size != group.machines.count:
            raise RuntimeError(
                f"the job has {group.machines.count} machines by now, but the topology has "
                f"{schedule.size}; use one that can be resized, such as base_k"
            )
        rounds = self._without(schedule, group.lost_machines())
        return _unscaled(*rounds.weights(group.machine, round))

    def _weights(self, round: int) -> _native.Weights:
        schedule, it = self._own_schedule(), self.options
        if self._fixed:
            return _unscaled(*self.fixed_edges(round))
        if schedule is None or self.has_weights:
            return self._group.topology.weights(it.self_weight, it.src_weights, it.dst_weights)
        return _unscaled(*self._edges_in(schedule, round))

    def carrier(self, round: int) -> Carrier:
        """This rank's part in an exchange that uses this round's edges in both directions."""
        if (weights := self._machine_weights(round)) is None:
            return Carrier(self._peers(round))
        neighbours = {machine for machine, _ in weights.sources + weights.destinations}
        return carrier(self._group, neighbours - {self._group.machine}, round)

    def _peers(self, round: int) -> list[int]:
        if not self.is_between_neighbours:
            _, sources, destinations = self._edges_in(self.topology(), round)
        else:
            weights = self._weights(round)
            if self.has_weights and self.options.dst_weights is None:
                # An in-neighbour does not know that this rank has left it out.
                weights = self._group.topology.default
            sources, destinations = weights.sources, weights.destinations
        return sorted({rank for rank, _ in sources + destinations} - {self._group.rank})

    def fingerprint(self, round: int) -> object:
        """A value that changes when `route` does, also if a dict of weights is edited in place."""
        it, group = self.options, self._group
        ranks = it.self_weight, it.src_weights, it.dst_weights
        weights = repr((ranks, it.src_machine_weights, it.dst_machine_weights))
        return round, it.communication_type, weights, group.topology, group.machine_topology

    def averaging_weights(self, round: int) -> _native.Weights:
        """For an exchange of differences, which works only if the weights make an average."""
        if not self.is_between_neighbours:
            raise ValueError(
                "this algorithm or compression needs communication_type neighbor_allreduce or "
                f"empty, not {self.options.communication_type}"
            )
        weights = self._weights(round)
        weight_sum = weights.own + sum(weight for _, weight in weights.sources)
        is_scaled = any(factor != 1 for _, factor in weights.destinations)
        if not self._fixed and (is_scaled or abs(weight_sum - 1) > 1e-6):
            raise ValueError(
                "compression needs weights that sum to 1, with no factors in dst_weights; "
                f"these sum to {weight_sum}, and the factors are {dict(weights.destinations)}"
            )
        return weights

    def route(self, round: int) -> Route:
        """The operation that mixes a bucket in this round."""
        it, group = self.options, self._group
        match it.communication_type:
            case CommunicationType.neighbor_allreduce if across := self._machine_weights(round):
                machines = group.machines
                return lambda views: Operation.sharded_neighbor_allreduce(views, across, machines)
            case CommunicationType.neighbor_allreduce:
                weights, per_edge = self._weights(round), self.counts_per_edge
                _check_sum(weights, it.dst_weights)
                return lambda views: Operation.neighbor_allreduce(views, weights, per_edge)
            case CommunicationType.hierarchical_neighbor_allreduce:
                weights = group.machine_weights(
                    it.self_weight, it.src_machine_weights, it.dst_machine_weights
                )
                _check_sum(weights, it.dst_machine_weights)
                return lambda views: Operation.hierarchical_neighbor_allreduce(
                    views, weights, group.machines
                )
            case CommunicationType.allreduce:
                return mean
        raise not_a_communication_type(it.communication_type)

    @contextmanager
    def rejecting(self, calls: Iterable[str], both_ways: bool = False) -> Iterator[None]:
        """If the block raises, send the error to the peers in place of the calls named `calls`.

        `both_ways` is for calls that send and receive on every edge, as those with `carrier` do.
        """
        try:
            yield
        except Exception as error:
            sides = self.options.src_weights, self.options.dst_weights
            edges: CountedEdges = sides if self.is_between_neighbours else None
            if both_ways:
                ends = [rank for side in sides if isinstance(side, dict | list) for rank in side]
                edges = ends, ends
            for name in calls:
                self._group.reject(str(error), name, edges if self.counts_per_edge else None)
            raise


def _unscaled(own: float, sources: Edges, destinations: Edges) -> _native.Weights:
    """A schedule's weights are all applied by the receivers."""
    return _native.Weights(own, sources, [(node, 1.0) for node, _ in destinations], [])


def _check_sum(weights: _native.Weights, destinations: Side | None) -> None:
    """Raise unless the weights sum to 1. Skipped if senders may scale, which they alone know."""
    total = weights.own + sum(weight for _, weight in weights.sources)
    has_factors = any(factor != 1 for _, factor in weights.destinations)
    if not has_factors and not (total > 1 and isinstance(destinations, Mapping)):
        refuse_sum(total)


def refuse_sum(total: float) -> None:
    """Raise unless the weights of an optimizer's mix add up to 1."""
    if math.isfinite(total) and abs(total - 1) > 1e-6:
        raise ValueError(
            f"the weights of this rank's mix sum to {total:.7g}, so every step would "
            f"{'shrink' if total < 1 else 'magnify'} the model; make them sum to 1"
        )
