"""Times several ways of doing one thing, in turns, so that noise falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from mpi4py import MPI

WORLD = MPI.COMM_WORLD
SIZES = (4, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
ROUNDS = 15
#: Seconds for one contender's turn.
TURN = 0.03

Action = Callable[[], object]


def _seconds(action: Action, repeats: int) -> float:
    """The mean time of a call on the slowest rank, after one call to warm up."""
    action()
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return float(WORLD.allreduce((time.perf_counter() - start) / repeats, MPI.MAX))


def medians(contenders: Mapping[str, Action]) -> dict[str, float]:
    """Microseconds a call."""
    repeats = {name: max(2, int(TURN / _seconds(action, 3))) for name, action in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, action in contenders.items():
            samples[name].append(_seconds(action, repeats[name]))
    return {name: statistics.median(times) * 1e6 for name, times in samples.items()}


def size_name(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def say(line: str) -> None:
    if WORLD.rank == 0:
        print(line, flush=True)


def report(
    title: str, rows: Iterable[tuple[str, Mapping[str, float]]], ratios: Sequence[tuple[str, str]]
) -> None:
    """Print a Markdown table of times, with a column for each pair of contenders in `ratios`."""
    say(f"\n{title}, in microseconds\n")
    for index, (label, times) in enumerate(rows):
        if index == 0:
            columns = ["", *times, *(f"{ours} / {theirs}" for ours, theirs in ratios)]
            say(f"| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")
        cells = [f"{value:,.{int(value < 100)}f}" for value in times.values()]
        cells += [f"{times[ours] / times[theirs]:.2f}" for ours, theirs in ratios]
        say(f"| {label} | {' | '.join(cells)} |")
