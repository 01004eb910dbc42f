"""Conversions between networkx graphs and ours. networkx is slow to import, so it loads on use."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING

from bluefog import _native

if TYPE_CHECKING:
    import networkx as nx


def check_graph(graph: object) -> None:
    """Raise `TypeError` unless `graph` is a simple networkx graph on nodes 0..n-1, n >= 1."""
    import networkx as nx

    if not isinstance(graph, nx.Graph) or graph.is_multigraph():
        raise TypeError(f"expected a networkx DiGraph or Graph, got {type(graph).__name__}")
    size = len(graph)
    if size == 0:
        raise TypeError("the graph has no nodes; it needs one for each rank")
    for node in graph:
        if not (isinstance(node, Integral) and 0 <= int(node) < size):
            raise TypeError(
                f"the nodes must be the ranks 0..{size - 1}, but one is {node!r}; "
                "networkx.convert_node_labels_to_integers renumbers them"
            )


def from_networkx(graph: nx.Graph, weighted: bool | None) -> _native.Graph:
    """Read a graph, with the meaning of `weighted` that `Schedule.from_graph` documents."""
    check_graph(graph)
    if weighted is None:
        import networkx as nx

        weighted = nx.is_weighted(graph)
    # The adjacency of an undirected graph lists each link from both ends, and a self loop once.
    edges = (
        (sender, receiver, data.get("weight", 1.0) if weighted else 1.0)
        for sender, receivers in graph.adjacency()
        for receiver, data in receivers.items()
    )
    native = _native.Graph.from_edges(len(graph), edges)
    return native if weighted else native.with_uniform_weights()


def to_networkx(graph: _native.Graph) -> nx.DiGraph:
    """A DiGraph with self loops, whose nodes and neighbours are all in ascending order."""
    import networkx as nx

    edges = graph.edges()  # First, since this is what refuses an absurd size.
    result = nx.DiGraph()
    result.add_nodes_from(range(graph.size))
    result.add_weighted_edges_from(edges)
    return result
