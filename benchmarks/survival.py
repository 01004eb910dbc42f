"""Times calls in a plain job and in an open one, when nothing fails. The jobs take turns."""

import json
import statistics
import subprocess
import sys
import time

import numpy as np

from tables import publish

SIZES = {"4 B": 4, "64 KiB": 64 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20}
FLAGS = {"plain": [], "open": ["--min-np", "1", "--max-np", "4"]}
ROUNDS = 15
TIMEOUT = 60


def as_rank() -> None:
    import bluefog.numpy as bf

    bf.init()
    times = {}
    for call in "neighbor_allreduce", "allreduce", "allreduce_":
        for label, size in SIZES.items():
            x, samples = np.ones(size // 4, np.float32), []
            for _ in range(100 if size > 1 << 20 else 2000):
                start = time.perf_counter()
                x = getattr(bf, call)(x)
                samples.append(time.perf_counter() - start)
            assert (x == 1).all()
            times[f"{call}, {label}"] = 1e6 * statistics.median(samples)
    if bf.rank() == 0:
        print(json.dumps(times))


def launch(flags: list[str]) -> dict[str, float]:
    command = ["bfrun", "-np", "2", *flags, sys.executable, __file__, "as a rank"]
    return dict(
        json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=TIMEOUT))
    )


def main() -> None:
    runs = [{name: launch(flags) for name, flags in FLAGS.items()} for _ in range(ROUNDS)]
    rows = [
        (call, {name: statistics.median(run[name][call] for run in runs) for name in FLAGS})
        for call in runs[0]["plain"]
    ]
    publish("Calls at 2 ranks", rows, [("open", "plain")], "microseconds")


if __name__ == "__main__":
    as_rank() if sys.argv[1:] else main()
