"""Choosing and reading the static graphs, between ranks and between machines."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bluefog._group.base import GroupState
from bluefog._group.neighbourhood import Neighbourhood
from bluefog.topology._family import family_of
from bluefog.topology._hierarchical import MachineSchedule

if TYPE_CHECKING:
    import networkx as nx

    from bluefog.topology import Schedule


class Graphs(GroupState):
    def _read_graph(
        self, graph: nx.Graph | Schedule, count: int, own: int, noun: str, weighted: bool
    ) -> Neighbourhood:
        if isinstance(graph, MachineSchedule) and noun == "rank":
            raise TypeError(
                "a hierarchical schedule is no static graph; pass it as an optimizer's topology="
            )
        chosen = Neighbourhood.read(graph, count, own, noun, weighted)
        chosen.family = family_of(graph) if self.may_grow else None
        return self.over_survivors(chosen)

    def set_topology(
        self, topology: nx.Graph | Schedule | None = None, is_weighted: bool = False
    ) -> bool:
        """Choose the static graph. Every rank should choose the same; the call itself is local.

        Args:
            topology: A networkx graph on nodes 0..size-1, in which the edge (i, j) means that i
                sends to j, or a static `Schedule`. By default `ExponentialGraph(size())`.
            is_weighted: Whether to use the graph's weights. If not, each mix is the plain mean of a
                rank and its in-neighbours.

        Returns:
            False, with nothing changed, if a window exists and the graph differs.

        Raises:
            TypeError: If `topology` has another type or number of nodes.
        """
        weighted = bool(is_weighted)
        if topology is None:
            chosen = self.default_topology(weighted)
        else:
            chosen = self._read_graph(topology, self.size, self.rank, "rank", weighted)
        if self.windows and not chosen.has_graph_of(self.topology):
            return False
        for window in self.windows.values():
            if window.topology is self.topology:
                window.topology = chosen
        self.topology, self.chose_topology = chosen, topology is not None
        return True

    def load_topology(self) -> nx.DiGraph:
        """The static graph."""
        return self.topology.graph

    def in_neighbor_ranks(self) -> list[int]:
        """The ranks that send to this one in the static graph, ascending."""
        return list(self.topology.in_neighbours)

    def out_neighbor_ranks(self) -> list[int]:
        """The ranks to which this one sends in the static graph, ascending."""
        return list(self.topology.out_neighbours)

    def is_topo_weighted(self) -> bool:
        """Whether the static graph's own weights are in use."""
        return self.topology.is_weighted

    def set_machine_topology(
        self, topology: nx.Graph | Schedule, is_weighted: bool = False
    ) -> bool:
        """As `set_topology`, for the graph between machines that hierarchical gossip uses."""
        self.machine_topology = self._read_graph(
            topology, self.machines.count, self.machine, "machine", bool(is_weighted)
        )
        return True

    def load_machine_topology(self) -> nx.DiGraph | None:
        """The graph between machines, if one has been set."""
        machines = self.machine_topology
        return machines.graph if machines else None

    def in_neighbor_machine_ranks(self) -> list[int]:
        """The machines that send to this one, ascending."""
        machines = self.machine_topology
        return list(machines.in_neighbours) if machines else []

    def out_neighbor_machine_ranks(self) -> list[int]:
        """The machines to which this one sends, ascending."""
        machines = self.machine_topology
        return list(machines.out_neighbours) if machines else []

    def is_machine_topo_weighted(self) -> bool:
        """Whether the machine graph's own weights are in use."""
        machines = self.machine_topology
        return machines.is_weighted if machines else False

    def set_skip_negotiate_stage(self, flag: bool) -> None:
        """While on, only the ranks on an edge need to make a dynamic neighbour call.

        Such calls then match by their order on each edge, so an edge that only one end lists is not
        an error, but a wait. While off, every rank makes every call, as it always does a
        hierarchical one.
        """
        self.per_edge = bool(flag)

    def get_skip_negotiate_stage(self) -> bool:
        """See `set_skip_negotiate_stage`."""
        return self.per_edge
