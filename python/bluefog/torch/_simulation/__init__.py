"""`simulate`, which runs a job's ranks in one process, in simulated time."""

import math
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from bluefog import _native, _turns
from bluefog._arguments import as_count, as_index, as_number
from bluefog.torch._simulation.ranks import run_ranks

__all__ = ["SimulationResults", "simulate", "simulate_work"]

T = TypeVar("T")

#: Each rank is a thread, and systems limit those.
_MOST_RANKS = 4096


class SimulationResults(list[T | None]):
    """What each rank's program has returned, by rank. A rank that died has None."""

    #: The simulated time at which the last program ended.
    seconds: float
    #: For each rank, as from `bytes_sent`.
    bytes_sent: list[int]
    #: How many messages were lost, and so sent again.
    messages_lost: int
    #: The ranks that died before their programs had ended.
    dead: list[int]


def simulate(
    n: SupportsIndex,
    program: Callable[..., T],
    *args: Any,
    seed: SupportsIndex = 0,
    step_time: SupportsFloat | Callable[[int, int], SupportsFloat] = 0.01,
    latency: SupportsFloat = 0.001,
    jitter: SupportsFloat = 0,
    bandwidth: SupportsFloat = math.inf,
    loss: SupportsFloat = 0,
    deaths: Mapping[int, SupportsFloat] | None = None,
) -> SimulationResults[T]:
    """Run `program(*args)` as each of `n` ranks, in this process, and return their results.

    The program is one that `bfrun` could run, with tensors on the CPU. The ranks are threads that
    take turns, so they share the arguments and all global variables: build the model inside. Each
    has its own random generators. If one raises, the others are stopped, and so does this call.

    Args:
        n: The number of ranks.
        program: The function that each rank runs.
        *args: Its arguments.
        seed: Decides the delays and losses, and the first state of each rank's generators.
        step_time: The seconds of computation before each step of a `GossipOptimizer`. It may be a
            function of the rank and of how many steps that has taken. See also `simulate_work`.
        latency: The seconds that a message takes.
        jitter: The mean of a further random delay, which is exponentially distributed.
        bandwidth: The bits a second that each rank can send.
        loss: The chance that a message is lost. As on TCP, it is sent again after a round trip.
        deaths: For some ranks, the time at which each dies. The others go on, as under `--min-np`.
    """
    size, seed = as_count("n", n, most=_MOST_RANKS), as_count("seed", seed, 0, 2**64 - 1)
    if not callable(program):
        raise TypeError(f"program must be a function, not {type(program).__name__}")
    if not isinstance(deaths, Mapping | None):
        raise TypeError(f"deaths must be a dict from rank to time, not {deaths!r}")
    times = [
        (as_index(rank, size, "in deaths, rank"), as_number("each of deaths", time, "[0, inf)"))
        for rank, time in (deaths or {}).items()
    ]
    network = (
        as_number("latency", latency, "[0, inf)"),
        as_number("jitter", jitter, "[0, inf)"),
        as_number("bandwidth", bandwidth, "[1, inf]") / 8,
        as_number("loss", loss, "[0, 0.99]"),
    )

    def seconds_of_step(rank: int, step: int) -> float:
        seconds = step_time(rank, step) if callable(step_time) else step_time
        return as_number("step_time", seconds, "[0, inf)")

    if not callable(step_time):
        seconds_of_step(0, 0)
    job = _native.Simulation(size, network, times, seed)
    ranks = run_ranks(job, lambda: program(*args), seed, seconds_of_step)
    results: SimulationResults[T] = SimulationResults(it.result for it in ranks)
    results.seconds, results.messages_lost = job.now, job.messages_lost
    results.bytes_sent = [it.group.bytes_sent() for it in ranks]
    results.dead = [it.group.rank for it in ranks if it.is_killed]
    return results


def simulate_work(seconds: SupportsFloat) -> None:
    """In a simulation, let this rank compute for so long. In a real job this does nothing.

    Apart from this and from `step_time`, a program's own code takes no simulated time.
    """
    _turns.pause(as_number("seconds", seconds, "[0, inf)"))
