"""Times several ways of doing one thing, in turns, so that noise falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from mpi4py import MPI

from tables import Rows, publish

WORLD = MPI.COMM_WORLD
SIZES = (4, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
ROUNDS = 15
#: Seconds for one contender's turn.
TURN = 0.03

Action = Callable[[], object]


def _seconds(action: Action, repeats: int, finish: Action) -> float:
    """The mean time of a call on the slowest rank, after one call to warm up."""
    action()
    finish()
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    finish()
    return float(WORLD.allreduce((time.perf_counter() - start) / repeats, MPI.MAX))


def each_round(
    contenders: Mapping[str, Action], finish: Action = lambda: None, fewest: int = 2
) -> Iterator[dict[str, float]]:
    """Seconds a call, round after round. A turn is at least `fewest` calls, and then `finish`,
    which waits for what they have left running."""
    repeats = {
        name: max(fewest, int(TURN / _seconds(action, 3, finish)))
        for name, action in contenders.items()
    }
    while True:
        yield {name: _seconds(action, repeats[name], finish) for name, action in contenders.items()}


def medians(contenders: Mapping[str, Action], rounds: int = ROUNDS) -> dict[str, float]:
    """Microseconds a call."""
    samples = list(islice(each_round(contenders), rounds))
    return {name: statistics.median(it[name] for it in samples) * 1e6 for name in contenders}


def milliseconds(contenders: Mapping[str, Action], rounds: int = ROUNDS) -> dict[str, float]:
    return {name: time / 1e3 for name, time in medians(contenders, rounds).items()}


def size_name(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def say(line: str) -> None:
    if WORLD.rank == 0:
        print(line, flush=True)


def report(
    title: str, rows: Rows, ratios: Sequence[tuple[str, str]] = (), unit: str = "microseconds"
) -> None:
    """Collective, since the rows may be measured as they are asked for."""
    if WORLD.rank == 0:
        publish(title, rows, ratios, unit)
    else:
        list(rows)
