"""The static graphs between ranks and between machines."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bluefog._neighbourhood import Neighbourhood
from bluefog._session import current

if TYPE_CHECKING:
    import networkx as nx

    from bluefog.topology import Schedule

__all__ = [
    "in_neighbor_machine_ranks",
    "in_neighbor_ranks",
    "is_machine_topo_weighted",
    "is_topo_weighted",
    "load_machine_topology",
    "load_topology",
    "out_neighbor_machine_ranks",
    "out_neighbor_ranks",
    "set_machine_topology",
    "set_topology",
]


def set_topology(topology: nx.Graph | Schedule | None = None, is_weighted: bool = False) -> bool:
    """Choose the static graph. Every rank should choose the same; the call itself is local.

    Args:
        topology: A networkx graph on nodes 0..size-1, in which the edge (i, j) means that i sends
            to j, or a static `Schedule`. By default `ExponentialGraph(size())`.
        is_weighted: Whether to use the graph's weights. If not, each mix is the plain mean of a
            rank and its in-neighbours.

    Returns:
        False, with nothing changed, if a window exists and the graph differs.

    Raises:
        TypeError: If `topology` has another type or number of nodes.
    """
    session, weighted = current(), bool(is_weighted)
    if topology is None:
        chosen = session.default_topology(weighted)
    else:
        chosen = Neighbourhood.read(topology, session.size, session.rank, "rank", weighted)
        session.over_survivors(chosen)
    if session.windows and not chosen.has_graph_of(session.topology):
        return False
    for window in session.windows.values():
        if window.topology is session.topology:
            window.topology = chosen
    session.topology, session.chose_topology = chosen, topology is not None
    return True


def load_topology() -> nx.DiGraph:
    """The static graph."""
    return current().topology.graph


def in_neighbor_ranks() -> list[int]:
    """The ranks that send to this one in the static graph, ascending."""
    return list(current().topology.in_neighbours)


def out_neighbor_ranks() -> list[int]:
    """The ranks to which this one sends in the static graph, ascending."""
    return list(current().topology.out_neighbours)


def is_topo_weighted() -> bool:
    """Whether the static graph's own weights are in use."""
    return current().topology.is_weighted


def set_machine_topology(topology: nx.Graph | Schedule, is_weighted: bool = False) -> bool:
    """As `set_topology`, for the graph between machines that hierarchical gossip uses."""
    session = current()
    session.machine_topology = Neighbourhood.read(
        topology, session.machines.count, session.machine, "machine", bool(is_weighted)
    )
    session.over_survivors(session.machine_topology)
    return True


def load_machine_topology() -> nx.DiGraph | None:
    """The graph between machines, if one has been set."""
    machines = current().machine_topology
    return machines.graph if machines else None


def in_neighbor_machine_ranks() -> list[int]:
    """The machines that send to this one, ascending."""
    machines = current().machine_topology
    return list(machines.in_neighbours) if machines else []


def out_neighbor_machine_ranks() -> list[int]:
    """The machines to which this one sends, ascending."""
    machines = current().machine_topology
    return list(machines.out_neighbours) if machines else []


def is_machine_topo_weighted() -> bool:
    """Whether the machine graph's own weights are in use."""
    machines = current().machine_topology
    return machines.is_weighted if machines else False
