"""`Schedule`: the graph and the weights of each round of gossip, and their properties."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Literal, SupportsFloat, SupportsIndex, TypeAlias, TypedDict

from bluefog import _native
from bluefog.topology._family import Family, family_of, set_family
from bluefog.topology._networkx import from_any_networkx, to_networkx

if TYPE_CHECKING:
    import networkx as nx
    import numpy as np
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike, NDArray

Rule: TypeAlias = Literal["metropolis", "max_degree", "best_constant"]

_RANDOM_PANELS = 4
_MAX_PANELS = 12
#: A notebook shows a schedule without being asked, so that must not take long.
_MAX_EDGES_IN_NOTEBOOK = 500_000


class Weights(TypedDict):
    """One rank's part in one round, as keywords for `neighbor_allreduce`."""

    self_weight: float
    src_weights: dict[int, float]
    dst_weights: list[int]


class Schedule:
    """The graph and weights of each round of gossip. A static graph has period 1.

    In round `t`, rank `i` replaces its value by `sum(matrix(t)[i, j] * x[j] for j in ranks)`.
    Get one from a function of `bluefog.topology`, such as `base_k`, or from `from_graph` or
    `from_matrix`. Schedules are immutable. Periodic ones are equal when their rounds have the same
    edges and weights, and random ones when they have the same family, size and seed.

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
                "use Schedule.from_graph, Schedule.from_matrix or a function such as base_k"
            )
        self.native = rounds
        self._name = name

    @classmethod
    def from_graph(
        cls, graph: nx.Graph, weighted: bool | None = None, *, weights: Rule | None = None
    ) -> Schedule:
        """The static schedule of a networkx graph.

        Args:
            graph: A `DiGraph`, whose edge `(i, j)` means that `i` sends to `j`, or a `Graph`,
                whose edges go both ways. Rank `i` is `sorted(graph)[i]`, or `list(graph)[i]` if
                the nodes cannot be sorted. Parallel edges count as one, and their weights add up.
            weighted: If true, `j` multiplies `i`'s value by the `weight` of edge `(i, j)`. A
                missing weight counts as 1 and a missing self loop as 0; nothing is normalized.
                If false, each rank takes the plain mean of itself and its in-neighbours.
                By default, true if the graph has edges and every one has a weight.
            weights: Instead of `weighted`, a rule that gives an undirected graph symmetric weights
                that keep the mean: `"metropolis"`, `"max_degree"` or `"best_constant"`.

        Raises:
            TypeError: If `graph` has another type or no nodes, or a weight is not a number.
            ValueError: If a weight is NaN or infinite, or the graph does not suit the rule.

        >>> import networkx as nx
        >>> Schedule.from_graph(nx.star_graph(3), weights="metropolis").weights(1)
        {'self_weight': 0.75, 'src_weights': {0: 0.25}, 'dst_weights': [0]}
        """
        if isinstance(weighted, str):
            raise TypeError(f"weighted must be a bool; for a rule, write weights={weighted!r}")
        if weights is not None and weighted is not None:
            raise TypeError(f"give either weighted={weighted!r} or weights={weights!r}, not both")
        native = from_any_networkx(graph, weighted if weights is None else False)
        schedule = cls._from_rounds([native], "from_graph", weights)
        if family := family_of(graph):
            name, build = f"from_graph({family.name}, {weighted}, {weights})", family.build
            set_family(
                schedule,
                Family(name, lambda n: cls.from_graph(build(n), weighted, weights=weights)),
            )
        return schedule

    @classmethod
    def from_matrix(cls, W: ArrayLike, weights: Rule | None = None) -> Schedule:
        """The schedule of a mixing matrix, or of a sequence of them that is played over and over.

        Args:
            W: A square numpy array, CPU tensor or nested list, or a sequence of those. Rank `i`
                multiplies the value of rank `j` by `W[i][j]`. Nothing is normalized.
            weights: A rule, as for `from_graph`. Then `W` only says which ranks are linked.

        Raises:
            TypeError: If `W` does not hold real numbers.
            ValueError: If it is not square or not finite, or does not suit the rule.

        >>> Schedule.from_matrix([[1, 0], [0.25, 0.75]]).weights(1)
        {'self_weight': 0.75, 'src_weights': {0: 0.25}, 'dst_weights': []}
        """
        from bluefog.topology._arrays import from_matrices

        return cls._from_rounds(from_matrices(W), "from_matrix", weights)

    @classmethod
    def _from_rounds(cls, rounds: list[_native.Graph], name: str, rule: Rule | None) -> Schedule:
        if rule is not None:
            rounds, name = [graph.with_rule(rule) for graph in rounds], f"{name}(weights={rule!r})"
        return cls(_native.Schedule(rounds), name)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.native.size

    @property
    def period(self) -> int | None:
        """The number of rounds after which the schedule repeats, or None if it is random."""
        return self.native.period

    @property
    def degree(self) -> int:
        """The most ranks that any rank sends to, or receives from, in one round."""
        return self.native.degree

    @property
    def is_static(self) -> bool:
        """Whether all rounds are the same."""
        return self.native.is_static

    @property
    def is_symmetric(self) -> bool:
        """Whether each round's matrix is its own transpose, within 1e-6."""
        return self.native.is_symmetric

    @property
    def is_row_stochastic(self) -> bool:
        """Whether each receiver's weights sum to 1, within 1e-6. They may be negative."""
        return self.native.is_row_stochastic

    @property
    def is_column_stochastic(self) -> bool:
        """Whether each sender's weights sum to 1, within 1e-6. They may be negative."""
        return self.native.is_column_stochastic

    @property
    def is_doubly_stochastic(self) -> bool:
        """Whether rows and columns sum to 1, and no weight is negative."""
        return self.native.is_doubly_stochastic

    @property
    def is_connected(self) -> bool:
        """Whether each rank reaches every other, over the rounds' edges of non-zero weight."""
        return self.native.is_connected

    def digest(self) -> str:
        """A 128-bit hash that is the same in two processes when their schedules are equal."""
        return self.native.digest()

    def weights(self, rank: SupportsIndex, t: SupportsIndex = 0) -> Weights:
        """One rank's part in round `t`, for `neighbor_allreduce(x, **weights)`.

        Neighbours are in ascending order, without the rank itself. The time grows with the degree.
        """
        self_weight, sources, destinations = self.native.weights(rank, t)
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
        return self.native.round(t).matrix()

    def to_graph(self, t: SupportsIndex = 0) -> nx.DiGraph:
        """Round `t` as a weighted `DiGraph` with self loops, in which the row is the sender."""
        return to_networkx(self.native.round(t))

    def spectral_gap(self) -> float:
        """`1 - ||P - J||_2`, where `P` is one period's product and `J` takes the exact mean.

        With doubly stochastic weights, a period removes at least this share of the distance from
        the mean: 1 is exact averaging, and 0 promises nothing. With others it can be negative.
        For a random schedule it is the share that one round removes, in root mean square.

        Raises:
            ValueError: If the graph mixes so slowly that the iteration does not settle.
        """
        return self.native.spectral_gap()

    def rounds_to_consensus(self, tolerance: SupportsFloat = 1e-6) -> int | None:
        """The rounds that leave at most `tolerance` of the distance from the mean, from any start.

        This is what the spectral gap promises, in whole periods; for a random schedule, in root
        mean square. None if the gap is not positive, or rows or columns do not sum to 1.

        >>> from bluefog.topology import base_k, ring
        >>> base_k(24).rounds_to_consensus(), ring(24).rounds_to_consensus()
        (6, 602)
        """
        return self.native.rounds_to_consensus(tolerance)

    def plot(self, rounds: SupportsIndex | None = None) -> Figure:
        """Draw each round as a panel of a new pyplot figure. Needs the `plot` extra.

        Up to 32 ranks sit on a circle. Larger graphs are drawn as the pattern of their matrix.

        Args:
            rounds: How many. By default a period, up to 12, or 4 of a random schedule.
        """
        from bluefog.topology._plot import plot_rounds

        count = self._panels() if rounds is None else operator.index(rounds)
        if count < 1:
            raise ValueError(f"rounds must be at least 1, got {count}")
        return plot_rounds(self.native, count, self._name)

    def _panels(self) -> int:
        return min(self.period or _RANDOM_PANELS, _MAX_PANELS)

    def _repr_png_(self) -> bytes | None:
        """The picture for a notebook. None makes it show the text instead."""
        if self._panels() * self.size * (self.degree + 1) > _MAX_EDGES_IN_NOTEBOOK:
            return None
        try:
            from bluefog.topology._plot import rounds_as_png
        except ImportError:
            return None
        return rounds_as_png(self.native, self._panels(), self._name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return type(self) is type(other) and self.native == other.native

    def __hash__(self) -> int:
        return hash((self.size, self.period))

    def __repr__(self) -> str:
        period = "no period" if self.period is None else f"period {self.period}"
        return f"<Schedule {self._name}: size {self.size}, {period}>"
