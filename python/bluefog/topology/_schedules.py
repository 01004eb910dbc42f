"""The usual schedules. Every round of each is doubly stochastic, so it keeps the mean."""

from typing import SupportsIndex

from bluefog import _native
from bluefog.topology._schedule import Schedule


def ring(n: SupportsIndex) -> Schedule:
    """Each of `n` ranks takes the mean of itself and its two neighbours on a circle.

    The spectral gap falls with the square of `n`.

    >>> round(ring(8).spectral_gap(), 4)
    0.1953
    """
    return Schedule(_native.Schedule.ring(n), "ring")


def exponential(n: SupportsIndex) -> Schedule:
    """Rank `i` of `n` takes the mean of itself and ranks `i - 1`, `i - 2`, `i - 4`, ...

    For even `n` the spectral gap is `2 / (1 + ceil(log2(n)))`. See "Exponential Graph is Provably
    Efficient for Decentralized Deep Training", arXiv 2110.13363.

    >>> exponential(8).weights(0)["src_weights"]
    {4: 0.25, 6: 0.25, 7: 0.25}
    """
    return Schedule(_native.Schedule.exponential(n), "exponential")


def one_peer_exponential(n: SupportsIndex) -> Schedule:
    """The edges of `exponential`, one a round: rank `i` takes the mean of itself and `i - 2**t`.

    The period is `ceil(log2(n))`. It gives the exact mean only if `n` is a power of two.

    >>> [one_peer_exponential(8).weights(0, t)["dst_weights"] for t in range(4)]
    [[1], [2], [4], [1]]
    """
    return Schedule(_native.Schedule.one_peer_exponential(n), "one_peer_exponential")
