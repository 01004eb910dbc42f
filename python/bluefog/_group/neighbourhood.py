"""The edges of one rank or machine in a static graph, and the weights that a call gives them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex, TypeAlias

from bluefog import _native
from bluefog._arguments import as_index, as_weight
from bluefog.topology import Schedule
from bluefog.topology._family import Family
from bluefog.topology._networkx import from_networkx, to_networkx

if TYPE_CHECKING:
    import networkx as nx

#: Weights by rank.
WeightMap: TypeAlias = Mapping[Any, SupportsFloat]
#: Weights by rank, or ranks that all have weight 1.
Side: TypeAlias = WeightMap | Iterable[SupportsIndex]
Edges: TypeAlias = list[tuple[int, float]]


def _ordered_copy(graph: nx.Graph) -> nx.DiGraph:
    """A directed copy whose nodes and edges ascend, so that its matrix is in order of rank."""
    import networkx as nx

    copy = nx.DiGraph()
    copy.graph.update(graph.graph)
    copy.add_nodes_from((node, graph.nodes[node]) for node in range(len(graph)))
    for node in range(len(graph)):
        copy.add_edges_from((node, int(end), graph[node][end]) for end in sorted(graph[node]))
    return copy


def describe_fixed(schedule: Schedule) -> str:
    return (
        f"one that cannot grow, of {schedule.size} nodes and with digest {schedule.digest()[:12]}"
    )


class Neighbourhood:
    """The static graph, as seen by one rank or one machine."""

    def __init__(self, graph: _native.Graph, own: int, noun: str, weighted: bool) -> None:
        self.noun, self.is_weighted = noun, weighted
        #: Makes the graph for another number of nodes, if that can be done.
        self.family: Family | None = None
        self._start(graph, own, None)

    def _start(self, native: _native.Graph, own: int, graph: nx.Graph | None) -> None:
        self.native, self.count, self._own, self._graph = native, native.size, own, graph
        self._lost: list[int] = []
        self._use(native)

    def resize(self, count: int, own: int) -> None:
        """Be node `own` of `count` from now on. Without a `family`, only `own` can change."""
        if count != self.count and self.family:
            other = self.read(self.family.build(count), count, own, self.noun, self.is_weighted)
            self._start(other.native, own, other.graph)
        elif count == self.count and own != self._own:
            self._start(self.native, own, self._graph)

    def describe(self) -> str:
        """A text that is the same on two ranks if their graphs will be."""
        name = (
            self.family.name
            if self.family
            else describe_fixed(Schedule(_native.Schedule([self.native])))
        )
        return name + " with its weights" * self.is_weighted

    def leave_out(self, lost: list[int]) -> None:
        """Use the graph without these nodes from now on. `graph` stays as it was given."""
        if lost != self._lost:
            self._lost = lost
            self._use(self.native.without(lost))

    def _use(self, graph: _native.Graph) -> None:
        self.own_weight, self.sources, destinations = graph.weights(self._own)
        self.in_neighbours = [node for node, _ in self.sources]
        self.out_neighbours = [node for node, _ in destinations]
        self._destinations = [(node, 1.0) for node in self.out_neighbours]
        self.default = _native.Weights(self.own_weight, self.sources, self._destinations, [])

    @classmethod
    def read(
        cls, graph: nx.Graph | Schedule, count: int, own: int, noun: str, weighted: bool
    ) -> Neighbourhood:
        """Check and convert a graph that a user gave."""
        if isinstance(graph, Schedule):
            if not graph.is_static:
                raise TypeError(f"{graph!r} changes each round; give it to GossipOptimizer instead")
            graph = graph.to_graph()
        native = from_networkx(graph, weighted)
        if native.size != count:
            raise TypeError(f"the graph has {native.size} nodes, but the job has {count} {noun}s")
        neighbourhood = cls(native, own, noun, weighted)
        neighbourhood._graph = _ordered_copy(graph)
        return neighbourhood

    @property
    def graph(self) -> nx.DiGraph:
        """The default graph is built on demand, since its size grows with the job's."""
        if self._graph is None:
            self._graph = to_networkx(self.native)
        return self._graph

    def has_graph_of(self, other: Neighbourhood) -> bool:
        """Whether both graphs have the same edges and weights, used or not."""
        ours, theirs = (from_networkx(side.graph, None).edges() for side in (self, other))
        return sorted(ours) == sorted(theirs)

    def edges(self, side: Side, argument: str) -> Edges:
        """One side of a call's edges, checked against the size of the job."""
        role = f"in {argument}, {self.noun}"
        if isinstance(side, Mapping):
            return [
                (as_index(node, self.count, role), as_weight(weight, f"each of {argument}"))
                for node, weight in side.items()
            ]
        if not isinstance(side, Iterable):
            raise TypeError(f"{argument} must be a dict or a list, not {side!r}")
        return [(as_index(node, self.count, role), 1.0) for node in side]

    def subset(self, side: Side | None, argument: str, incoming: bool, hint: str = "") -> Edges:
        """Some of the neighbours on one side; by default all, at weight 1. Refuses other nodes."""
        allowed = self.in_neighbours if incoming else self.out_neighbours
        if side is None:
            return [(node, 1.0) for node in allowed]
        edges = self.edges(side, argument)
        for node, _ in edges:
            if node not in allowed and node not in self._lost:
                raise ValueError(
                    f"{argument} names {self.noun} {node}, which is not among the "
                    f"{'in' if incoming else 'out'}-neighbours {allowed}{hint}"
                )
        return edges

    def weights(
        self, self_weight: SupportsFloat | None, src: WeightMap | None, dst: Side | None
    ) -> _native.Weights:
        """The edges of one gossip call."""
        if self_weight is None and src is None and dst is None:
            return self.default
        if plain := _native.Weights.plain(self_weight, src, dst, self.count):
            return plain
        infix = "" if self.noun == "rank" else f"{self.noun}_"
        src_name, dst_name = f"src_{infix}weights", f"dst_{infix}weights"
        if self_weight is None or src is None:
            raise ValueError(f"self_weight and {src_name} go together, and {dst_name} needs both")
        if not isinstance(src, Mapping):
            raise TypeError(f"{src_name} must be a dict from {self.noun} to weight, not {src!r}")
        own = as_weight(self_weight, "self_weight")
        if dst is not None:
            return _native.Weights(own, self.edges(src, src_name), self.edges(dst, dst_name), [])
        sources = self.subset(src, src_name, True, f"; pass {dst_name} too for other edges")
        used = dict(sources)
        declined = [node for node in self.in_neighbours if node not in used]
        return _native.Weights(own, sources, self._destinations, declined)
