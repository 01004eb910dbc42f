"""The `Schedule` type."""

from __future__ import annotations

from typing import TYPE_CHECKING, SupportsIndex, TypedDict

from bluefog import _native
from bluefog.topology._networkx import from_networkx, to_networkx

if TYPE_CHECKING:
    import networkx as nx
    import numpy as np
    from matplotlib.figure import Figure
    from numpy.typing import NDArray


class Weights(TypedDict):
    """One rank's part in one round, as keywords for `neighbor_allreduce`."""

    self_weight: float
    src_weights: dict[int, float]
    dst_weights: list[int]


class Schedule:
    """The graph and weights of each round of gossip. A static graph has period 1.

    In round `t`, rank `i` replaces its value by `sum(matrix(t)[i, j] * x[j] for j in ranks)`.
    Get one from a function of `bluefog.topology`, such as `ring`, or from `Schedule.from_graph`.
    Schedules are immutable, and equal when their rounds have the same edges and weights.

    >>> from bluefog.topology import one_peer_exponential
    >>> schedule = one_peer_exponential(8)
    >>> schedule
    <Schedule one_peer_exponential: size 8, period 3>
    >>> schedule.weights(rank=0, t=1)
    {'self_weight': 0.5, 'src_weights': {6: 0.5}, 'dst_weights': [2]}
    """

    def __init__(self, rounds: _native.Schedule, name: str = "custom") -> None:
        if not isinstance(rounds, _native.Schedule):
            raise TypeError(
                f"cannot make a Schedule directly from a {type(rounds).__name__}; "
                "use Schedule.from_graph, or a function such as bluefog.topology.ring"
            )
        self._rounds = rounds
        self._name = name

    @classmethod
    def from_graph(cls, graph: nx.Graph, weighted: bool | None = None) -> Schedule:
        """The static schedule of a networkx graph.

        Args:
            graph: A `DiGraph`, whose edge `(i, j)` means that `i` sends to `j`, or a `Graph`,
                whose edges go both ways. Its nodes are 0..n-1, inserted in any order.
            weighted: If true, `j` multiplies `i`'s value by the `weight` of edge `(i, j)`. A
                missing weight counts as 1 and a missing self loop as 0; nothing is normalized.
                If false, each rank takes the plain mean of itself and its in-neighbours.
                By default, true if the graph has edges and every one has a weight.

        Raises:
            TypeError: If `graph` has another type or other nodes, or a weight is not a number.
            ValueError: If a weight is NaN or infinite.

        >>> import networkx as nx
        >>> Schedule.from_graph(nx.path_graph(3)).weights(0)
        {'self_weight': 0.5, 'src_weights': {1: 0.5}, 'dst_weights': [1]}
        """
        return cls(_native.Schedule([from_networkx(graph, weighted)]), "from_graph")

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._rounds.size

    @property
    def period(self) -> int:
        """The number of rounds after which the schedule repeats."""
        return self._rounds.period

    def weights(self, rank: SupportsIndex, t: SupportsIndex = 0) -> Weights:
        """One rank's part in round `t`, for `neighbor_allreduce(x, **weights)`.

        Neighbours ascend and leave out the rank itself. The cost follows the rank's degree.
        """
        self_weight, sources, destinations = self._rounds.round(t).weights(rank)
        return {
            "self_weight": self_weight,
            "src_weights": dict(sources),
            "dst_weights": [destination for destination, _ in destinations],
        }

    def matrix(self, t: SupportsIndex = 0) -> NDArray[np.float64]:
        """The dense mixing matrix of round `t`, in which the row is the receiver.

        Raises:
            MemoryError: Above 32,768 ranks, or if the matrix cannot be allocated.
        """
        return self._rounds.round(t).matrix()

    def to_graph(self, t: SupportsIndex = 0) -> nx.DiGraph:
        """Round `t` as a weighted `DiGraph` with self loops, in which the row is the sender."""
        return to_networkx(self._rounds.round(t))

    def spectral_gap(self) -> float:
        """`1 - ||P - J||_2`, where `P` is one period's product and `J` takes the exact mean.

        With doubly stochastic weights, a period removes at least this share of the distance from
        the mean: 1 is exact averaging, and 0 promises nothing. With others it can be negative.

        Raises:
            ValueError: Above 4,096 ranks, unless every rank has the same weights at the same
                distances, as in rings and exponential graphs.
        """
        return self._rounds.spectral_gap()

    def plot(self) -> Figure:
        """Draw one period, a panel a round, in a new pyplot figure. Needs the `plot` extra.

        Up to 32 ranks sit on a circle. Larger graphs are drawn as the pattern of their matrix.
        """
        from bluefog.topology._plot import plot_rounds

        rounds = [self._rounds.round(t) for t in range(self.period)]
        return plot_rounds(rounds, f"{self._name}, size {self.size}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return self._rounds == other._rounds

    def __hash__(self) -> int:
        return hash((self.size, self.period))

    def __repr__(self) -> str:
        return f"<Schedule {self._name}: size {self.size}, period {self.period}>"
