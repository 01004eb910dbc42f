"""Conversions between networkx graphs and ours. networkx is slow to import, so it loads on use."""

from __future__ import annotations

import contextlib
from numbers import Integral
from typing import TYPE_CHECKING

from bluefog import _native

if TYPE_CHECKING:
    import networkx as nx


def check_graph(graph: object) -> None:
    """Raise `TypeError` unless `graph` is a simple networkx graph on nodes 0..n-1, n >= 1."""
    checked = _any_graph(graph)
    if checked.is_multigraph():
        raise TypeError(f"expected a networkx DiGraph or Graph, got {type(graph).__name__}")
    size = len(checked)
    for node in checked:
        if not (isinstance(node, Integral) and 0 <= int(node) < size):
            raise TypeError(
                f"the nodes must be the ranks 0..{size - 1}, but one is {node!r}; "
                "networkx.convert_node_labels_to_integers renumbers them"
            )


def _any_graph(graph: object) -> nx.Graph:
    import networkx as nx

    if not isinstance(graph, nx.Graph):
        hint = "; Schedule.from_matrix takes a matrix" if hasattr(graph, "shape") else ""
        raise TypeError(f"expected a networkx DiGraph or Graph, got {type(graph).__name__}{hint}")
    if len(graph) == 0:
        raise TypeError("the graph has no nodes; it needs one for each rank")
    return graph


def from_networkx(graph: nx.Graph, weighted: bool | None) -> _native.Graph:
    """Read a simple graph whose nodes are the ranks."""
    check_graph(graph)
    return from_any_networkx(graph, weighted)


def from_any_networkx(graph: nx.Graph, weighted: bool | None) -> _native.Graph:
    """Read a graph, with the ranks and weights that `Schedule.from_graph` documents."""
    nodes = list(_any_graph(graph))
    with contextlib.suppress(TypeError):
        nodes = sorted(nodes)
    rank = {node: position for position, node in enumerate(nodes)}
    if weighted is None:
        import networkx as nx

        weighted = nx.is_weighted(graph)
    has_parallel_edges = graph.is_multigraph()
    # The adjacency of an undirected graph lists each link from both ends, and a self loop once.
    edges = (
        (rank[sender], rank[receiver], data.get("weight", 1.0) if weighted else 1.0)
        for sender, receivers in graph.adjacency()
        for receiver, link in receivers.items()
        for data in (link.values() if has_parallel_edges else [link])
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
