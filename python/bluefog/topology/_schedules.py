"""The built-in schedules. Every round is doubly stochastic, so it keeps the mean over ranks."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

from bluefog import _native
from bluefog.topology._family import resizable
from bluefog.topology._schedule import Schedule


def _named(rounds: _native.Schedule | _native.Graph, family: str, **settings: object) -> Schedule:
    """A graph makes a static schedule. Settings that are None stay out of the name."""
    if isinstance(rounds, _native.Graph):
        rounds = _native.Schedule([rounds])
    given = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
    return Schedule(rounds, f"{family}({given})" if given else family)


@resizable
def base_k(n: SupportsIndex, k: SupportsIndex = 1) -> Schedule:
    """The Base-(k+1) graph: symmetric rounds of at most `k` peers that give the exact mean.

    It is exact for any `n`, in a period of at most `2 * log(n, k + 1) + 2`. See "Beyond Exponential
    Graph: Communication-Efficient Topologies for Decentralized Learning via Finite-time
    Convergence", arXiv 2305.11420.

    >>> base_k(6)
    <Schedule base_k(k=1): size 6, period 4>
    """
    return _named(_native.Schedule.base_k(n, k), "base_k", k=k)


@resizable
def ring(n: SupportsIndex) -> Schedule:
    """Each of `n` ranks takes the mean of itself and its two neighbours on a circle.

    The spectral gap falls with the square of `n`.

    >>> round(ring(8).spectral_gap(), 4)
    0.1953
    """
    return _named(_native.Schedule.ring(n), "ring")


@resizable
def exponential(n: SupportsIndex) -> Schedule:
    """Rank `i` of `n` takes the mean of itself and ranks `i - 1`, `i - 2`, `i - 4`, ...

    For even `n` the spectral gap is `2 / (1 + ceil(log2(n)))`. See "Exponential Graph is Provably
    Efficient for Decentralized Deep Training", arXiv 2110.13363.

    >>> exponential(8).weights(0)["src_weights"]
    {4: 0.25, 6: 0.25, 7: 0.25}
    """
    return _named(_native.Schedule.exponential(n), "exponential")


@resizable
def one_peer_exponential(n: SupportsIndex) -> Schedule:
    """The edges of `exponential`, one a round: rank `i` takes the mean of itself and `i - 2**t`.

    The period is `ceil(log2(n))`. It gives the exact mean only if `n` is a power of two.

    >>> [one_peer_exponential(8).weights(0, t)["dst_weights"] for t in range(4)]
    [[1], [2], [4], [1]]
    """
    return _named(_native.Schedule.one_peer_exponential(n), "one_peer_exponential")


@resizable
def symmetric_exponential(n: SupportsIndex, base: SupportsIndex = 4) -> Schedule:
    """Rank `i` takes the mean of itself and `i ± d`, for each power `d` of `base` up to `n / 2`.

    >>> symmetric_exponential(16).weights(0)["dst_weights"]
    [1, 4, 12, 15]
    """
    return _named(_native.Graph.symmetric_exponential(n, base), "symmetric_exponential", base=base)


@resizable
def complete(n: SupportsIndex) -> Schedule:
    """Every rank takes the mean of all `n`, as in an allreduce."""
    return _named(_native.Graph.fully_connected(n), "complete")


def torus(rows: SupportsIndex, columns: SupportsIndex) -> Schedule:
    """Each rank takes the mean of itself and its four neighbours in a grid that wraps around.

    Ranks are numbered row by row. A side shorter than 3 leaves fewer neighbours.

    >>> torus(4, 4).weights(0)["dst_weights"]
    [1, 3, 4, 12]
    """
    return _named(_native.Graph.torus(rows, columns), "torus", rows=rows, columns=columns)


@resizable
def hypercube(n: SupportsIndex) -> Schedule:
    """Each rank takes the mean of itself and the ranks that differ from it in one bit.

    `n` must be a power of two. The spectral gap is `2 / (1 + log2(n))`.
    """
    return _named(_native.Graph.hypercube(n), "hypercube")


@resizable
def one_peer_hypercube(n: SupportsIndex) -> Schedule:
    """The edges of `hypercube`, one a round: rank `i` takes the mean of itself and `i ^ 2**t`.

    `n` must be a power of two. It is exact after `log2(n)` rounds, and equals `base_k(n)`.
    """
    return _named(_native.Schedule.one_peer_hypercube(n), "one_peer_hypercube")


@resizable
def hyper_cuboid(n: SupportsIndex | Iterable[SupportsIndex]) -> Schedule:
    """In round `t`, the ranks that differ only in digit `t` take their mean. A period is exact.

    Give the radices of the digits, least digit first, or the number of ranks, whose prime factors
    are then the radices. See "On Graphs with Finite-Time Consensus and Their Use in Gradient
    Tracking", arXiv 2311.01317.

    >>> [hyper_cuboid([3, 2]).weights(0, t)["dst_weights"] for t in range(2)]
    [[1, 2], [3]]
    """
    if not isinstance(n, Iterable):
        return _named(_native.Schedule.prime_hyper_cuboid(n), "hyper_cuboid")
    radices = list(n)
    rounds = _native.Schedule.hyper_cuboid(radices)
    return _named(rounds, f"hyper_cuboid({[operator.index(radix) for radix in radices]})")


@resizable
def random_matching(n: SupportsIndex, seed: SupportsIndex = 0) -> Schedule:
    """Each round pairs the ranks at random, and each pair takes its mean. An odd one out idles.

    A round is a pure function of `seed` and `t`, so all ranks must give the same seed.

    >>> random_matching(8, seed=3)
    <Schedule random_matching(seed=3): size 8, no period>
    """
    return _random("random_matching", n, seed)


@resizable
def od_equi_dyn(n: SupportsIndex, seed: SupportsIndex = 0) -> Schedule:
    """Each round draws a shift `u`, and rank `i` gives `i - u` the weight `(n - 1) / (2 * n)`.

    A round about halves the squared distance from the mean, for any `n`. This and the other
    EquiTopo graphs are from "Communication-Efficient Topologies for Decentralized Learning with
    O(1) Consensus Rate", arXiv 2210.07881.
    """
    return _random("od_equi_dyn", n, seed)


@resizable
def ou_equi_dyn(n: SupportsIndex, seed: SupportsIndex = 0) -> Schedule:
    """The symmetric `od_equi_dyn`: from a random start, each free `i` pairs with a free `i + u`."""
    return _random("ou_equi_dyn", n, seed)


def _random(family: str, n: SupportsIndex, seed: SupportsIndex) -> Schedule:
    return _named(_native.Schedule.random(family, n, seed, []), family, seed=seed)


@resizable
def d_equi_static(
    n: SupportsIndex, shifts: SupportsIndex | None = None, seed: SupportsIndex = 0
) -> Schedule:
    """Rank `i` keeps `1 / n`, and shares the rest equally among `i - u` for random shifts `u`.

    It draws `shifts` of them with replacement, by default `ceil(log2(n))`, and keeps the best of
    eight connected draws. Given `n - 1` or more it uses each shift once, which is `complete(n)`.

    >>> d_equi_static(1000).spectral_gap() > exponential(1000).spectral_gap()
    True
    """
    graph = _native.Graph.equi_static(n, shifts, seed, directed=True)
    return _named(graph, "d_equi_static", shifts=shifts, seed=seed)


@resizable
def u_equi_static(
    n: SupportsIndex, shifts: SupportsIndex | None = None, seed: SupportsIndex = 0
) -> Schedule:
    """The mean of `d_equi_static` and its transpose: symmetric, with up to twice the degree."""
    graph = _native.Graph.equi_static(n, shifts, seed, directed=False)
    return _named(graph, "u_equi_static", shifts=shifts, seed=seed)
