"""Times `bfrun report` on a real job's million events, against Python's parsing of those files."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tables import publish

RANKS, EVENTS, ROUNDS = 4, 1_000_000, 5
#: A call is four events.
PROGRAM = f"""
import numpy as np, bluefog.numpy as bf
bf.init()
for step in range({EVENTS // RANKS // 4}):
    bf.neighbor_allreduce(np.ones(8), name=f"layer{{step % 161}}.weight")
"""
TIMEOUT = 120


def bfrun(*arguments: object) -> None:
    command = ["bfrun", *map(str, arguments)]
    subprocess.run(command, stdout=subprocess.DEVNULL, timeout=TIMEOUT, check=True)


def marks(events: Iterable[dict[str, Any]]) -> int:
    return sum(event["ph"] in "BEbe" for event in events)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/trace"
        bfrun("-np", RANKS, "--timeline-filename", prefix, sys.executable, "-c", PROGRAM)
        files = list(Path(folder).iterdir())
        contenders: dict[str, Callable[[], object]] = {
            "bfrun report": lambda: bfrun("report", prefix),
            "json.loads": lambda: [len(json.loads(file.read_bytes())) for file in files],
        }
        turns = [{name: seconds(it) for name, it in contenders.items()} for _ in range(ROUNDS)]
        merged = json.loads(Path(f"{prefix}-report.json").read_bytes())
        assert marks(merged["traceEvents"]) == EVENTS
    times = {name: statistics.median(turn[name] for turn in turns) for name in contenders}
    rows = [(f"{EVENTS:,} events", times)]
    publish(f"A report on {RANKS} ranks", rows, [("bfrun report", "json.loads")], "seconds")
