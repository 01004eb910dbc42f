"""The conditions that an algorithm or a compression puts on the topology, and their check."""

from collections.abc import Callable
from enum import Enum, Flag, auto

from bluefog._caller import warn
from bluefog._gossip.routing import Routing
from bluefog.topology import Schedule


class Needs(Flag):
    """Conditions on every round's weights. `GossipOptimizer` refuses a topology that fails one."""

    NOTHING = 0
    #: The weights sum to 1 at each receiver.
    AVERAGES = auto()
    #: The weights sum to 1 at each sender, or else at each receiver.
    SHARES = auto()
    #: Over the rounds, a path leads from every rank to every other.
    CONNECTED = auto()
    #: The weights sum to 1 at each sender and receiver, so the mean over ranks is kept.
    BALANCED = auto()
    #: `BALANCED`, and no weight is negative.
    DOUBLY_STOCHASTIC = auto()
    SYMMETRIC = auto()
    #: Every round is the same.
    STATIC = auto()


class Drift(Enum):
    """When an algorithm's gradients get drift correction, unless the program says otherwise."""

    NEVER = auto()
    #: Around any optimizer but SGD, since the mean of adaptive steps misses the joint optimum.
    IF_ADAPTIVE = auto()
    #: Around any optimizer. Adam's steps also get the length that they have under DDP.
    ALWAYS = auto()
    #: The algorithm cannot exchange trackers, and so refuses an optimizer that would need them.
    IMPOSSIBLE = auto()


#: One rank cannot check these needs alone, so they rule out weights that are assigned later.
STRICT = ~(Needs.AVERAGES | Needs.CONNECTED)

_REWEIGH = "Schedule.from_graph(graph, weights='metropolis') suits any undirected graph"
_PUSH = "GossipOptimizer's algorithm='stochastic_gradient_push'"
_STATIC = (
    "use a static symmetric graph such as ring(n), torus(rows, columns) or "
    "symmetric_exponential(n), which is the default"
)
_SYMMETRIC = "use a symmetric schedule such as base_k(n), ring(n) or random_matching(n)"


def _can_mix(schedule: Schedule) -> bool:
    """False if there is no spectral gap, for the static graphs that cannot converge without one."""
    is_shift = schedule.degree == 1 and schedule.is_doubly_stochastic
    gap_decides = schedule.is_static and (schedule.is_symmetric or is_shift)
    return not gap_decides or schedule.rounds_to_consensus() is not None


#: For each need: its test, what it asks for, and what to do.
_CONDITIONS: dict[Needs, tuple[Callable[[Schedule], bool], str, str]] = {
    Needs.STATIC: (lambda s: s.is_static, "a graph that stays the same, or it diverges", _STATIC),
    Needs.SYMMETRIC: (lambda s: s.is_symmetric, "an undirected graph with symmetric weights", ""),
    Needs.AVERAGES: (
        lambda s: s.is_row_stochastic,
        "weights that sum to 1 at each receiver",
        f"{_REWEIGH}, and {_PUSH} takes sums of 1 at each sender",
    ),
    Needs.SHARES: (
        lambda s: s.is_row_stochastic or s.is_column_stochastic,
        "weights that sum to 1 at each sender, or at each receiver",
        "a graph without weights gets even shares",
    ),
    Needs.BALANCED: (
        lambda s: s.is_row_stochastic and s.is_column_stochastic,
        "weights that sum to 1 at each sender too",
        f"{_REWEIGH}, and {_PUSH} takes any directed one",
    ),
    Needs.DOUBLY_STOCHASTIC: (
        lambda s: s.is_doubly_stochastic,
        "weights of 0 or more that sum to 1 at each sender and receiver",
        _REWEIGH,
    ),
    Needs.CONNECTED: (
        lambda s: s.is_connected,
        "a connected graph, with a path from every rank to every other",
        "add edges, or use base_k(n)",
    ),
    Needs.AVERAGES | Needs.CONNECTED: (
        _can_mix,
        "weights that bring the ranks together, with a spectral gap above 0",
        f"let each rank keep a share of its own value; {_REWEIGH}",
    ),
}


def check_needs(who: str, needs: Needs, routing: Routing, corrects_drift: bool) -> None:
    """Refuse a topology that fails a need, and warn of one that weights the ranks' data unevenly.
    Drift correction evens that out."""
    schedule, origin = routing.topology(), routing.describe_topology()
    for need, (holds, wanted, advice) in _CONDITIONS.items():
        if need in needs and not holds(schedule):
            symmetric = _STATIC if Needs.STATIC in needs else _SYMMETRIC
            advice = advice or f"{symmetric}; {_REWEIGH}"
            raise ValueError(f"{who} needs {wanted}, and cannot use {origin}; {advice}")
    if Needs.AVERAGES in needs and not (schedule.is_column_stochastic or corrects_drift):
        warn(
            f"under {origin} some ranks' data count more than others', since the weights do not "
            f"sum to 1 at each sender; {_REWEIGH}"
        )
