"""Graphs and dynamic patterns under Bluefog's names, also at `bluefog.common.topology_util`.

A topology here is a `networkx.DiGraph` on nodes 0..n-1 with self loops. The `weight` of edge
`(i, j)` is what `j` multiplies `i`'s value by, so in `networkx.to_numpy_array` the row is the
sender: the transpose of `Schedule.matrix`.

The dynamic patterns are endless iterators of `(send_ranks, recv_ranks)`, one pair a round. Those
over machines take `local_size` consecutive ranks as one machine.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, SupportsIndex

from bluefog._native import Graph, PeerRounds
from bluefog.topology._family import resizable
from bluefog.topology._networkx import check_graph, from_networkx, to_networkx

if TYPE_CHECKING:
    import networkx as nx

__all__ = [
    "ExponentialGraph",
    "ExponentialTwoGraph",
    "FullyConnectedGraph",
    "GetDynamicOnePeerSendRecvRanks",
    "GetDynamicSendRecvRanks",
    "GetExp2DynamicSendRecvMachineRanks",
    "GetInnerOuterExpo2DynamicSendRecvRanks",
    "GetInnerOuterRingDynamicSendRecvRanks",
    "GetRecvWeights",
    "GetSendWeights",
    "IsRegularGraph",
    "IsTopologyEquivalent",
    "MeshGrid2DGraph",
    "RingGraph",
    "StarGraph",
    "SymmetricExponentialGraph",
]


def ExponentialTwoGraph(size: SupportsIndex) -> nx.DiGraph:
    """`ExponentialGraph` with base 2."""
    return ExponentialGraph(size, 2)


@resizable
def ExponentialGraph(size: SupportsIndex, base: SupportsIndex = 2) -> nx.DiGraph:
    """Rank `i` sends to `i + d` for each power `d` of `base` below `size`, with equal weights.

    >>> list(ExponentialGraph(12, base=3).successors(0))
    [0, 1, 3, 9]
    """
    return to_networkx(Graph.exponential(size, base))


@resizable
def SymmetricExponentialGraph(size: SupportsIndex, base: SupportsIndex = 4) -> nx.DiGraph:
    """Rank `i` exchanges with `i - d` and `i + d` for each power `d` of `base` up to `size / 2`.

    The weights are equal.
    """
    return to_networkx(Graph.symmetric_exponential(size, base))


@resizable
def RingGraph(size: SupportsIndex, connect_style: SupportsIndex = 0) -> nx.DiGraph:
    """A circle with equal weights.

    Rank `i` sends to `i - 1` and `i + 1` if `connect_style` is 0, only to `i - 1` if it is 1, and
    only to `i + 1` if it is 2.
    """
    return to_networkx(Graph.ring(size, connect_style))


@resizable
def MeshGrid2DGraph(
    size: SupportsIndex, shape: Sequence[SupportsIndex] | None = None
) -> nx.DiGraph:
    """A grid of `(rows, columns)`, numbered row by row, without wrap-around.

    The default shape is the squarest one, with no more rows than columns. Weights follow the
    Metropolis rule: `1 / (1 + the larger degree of the two ends)`, and each rank keeps the rest.
    """
    return to_networkx(Graph.mesh_grid(size, shape))


@resizable
def StarGraph(size: SupportsIndex, center_rank: SupportsIndex = 0) -> nx.DiGraph:
    """The centre exchanges with every other rank, with weight `1 / size`. A leaf keeps the rest."""
    return to_networkx(Graph.star(size, center_rank))


@resizable
def FullyConnectedGraph(size: SupportsIndex) -> nx.DiGraph:
    """Every rank sends to every other, with weight `1 / size`."""
    return to_networkx(Graph.fully_connected(size))


def IsTopologyEquivalent(topo1: nx.Graph | None, topo2: nx.Graph | None) -> bool:
    """Whether two graphs have the same weight matrix. False if either is `None`."""
    if topo1 is None or topo2 is None:
        return False
    return _matrix_entries(topo1) == _matrix_entries(topo2)


def _matrix_entries(topo: nx.Graph) -> tuple[int, list[tuple[int, int, float]]]:
    graph = from_networkx(topo, weighted=True)
    return graph.size, [edge for edge in graph.edges() if edge[2] != 0]


def IsRegularGraph(topo: nx.Graph) -> bool:
    """Whether all nodes have the same degree, counting edges in and out."""
    check_graph(topo)
    return len({degree for _, degree in topo.degree}) == 1


def GetRecvWeights(topo: nx.Graph, rank: SupportsIndex) -> tuple[float, dict[int, float]]:
    """`rank`'s own weight, and what it multiplies each in-neighbour's value by.

    >>> GetRecvWeights(RingGraph(4, connect_style=2), 0)
    (0.5, {3: 0.5})
    """
    self_weight, sources, _ = from_networkx(topo, weighted=True).weights(rank)
    return self_weight, dict(sources)


def GetSendWeights(topo: nx.Graph, rank: SupportsIndex) -> tuple[float, dict[int, float]]:
    """`rank`'s own weight, and what each out-neighbour multiplies its value by."""
    self_weight, _, destinations = from_networkx(topo, weighted=True).weights(rank)
    return self_weight, dict(destinations)


def GetDynamicOnePeerSendRecvRanks(
    topo: nx.Graph, self_rank: SupportsIndex
) -> Iterator[tuple[list[int], list[int]]]:
    """Each rank sends to its out-neighbours in turn, counted upwards from itself and wrapping.

    It receives from all who chose it. A rank with no out-neighbour sends to no one.

    >>> rounds = GetDynamicOnePeerSendRecvRanks(ExponentialGraph(8), 0)
    >>> next(rounds), next(rounds)
    (([1], [7]), ([2], [6]))
    """
    return PeerRounds.one_peer(from_networkx(topo, weighted=False), self_rank)


GetDynamicSendRecvRanks = GetDynamicOnePeerSendRecvRanks


def GetExp2DynamicSendRecvMachineRanks(
    world_size: SupportsIndex,
    local_size: SupportsIndex,
    self_rank: SupportsIndex,
    local_rank: SupportsIndex,
) -> Iterator[tuple[list[int], list[int]]]:
    """Each machine sends to the one 1, 2, 4, ... places ahead. The lists hold machine numbers."""
    return PeerRounds.exponential_machines(world_size, local_size, self_rank, local_rank)


def GetInnerOuterRingDynamicSendRecvRanks(
    world_size: SupportsIndex, local_size: SupportsIndex, self_rank: SupportsIndex
) -> Iterator[tuple[list[int], list[int]]]:
    """In round `t`, local rank `t % local_size` sends to its counterpart on the next machine.

    The others form a ring inside the machine that skips it. `local_size` must be at least 3.
    """
    return PeerRounds.inner_outer_ring(world_size, local_size, self_rank)


def GetInnerOuterExpo2DynamicSendRecvRanks(
    world_size: SupportsIndex, local_size: SupportsIndex, self_rank: SupportsIndex
) -> Iterator[tuple[list[int], list[int]]]:
    """Like `GetInnerOuterRingDynamicSendRecvRanks`, in hops of 1, 2, 4, ... on both rings."""
    return PeerRounds.inner_outer_exponential(world_size, local_size, self_rank)
