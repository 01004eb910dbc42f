"""Compares the time and memory that one rank needs in jobs of 8 to 128 ranks on one machine."""

import json
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

from tables import publish

SIZES = (8, 64, 128)
ROUNDS = 3
STEPS = 300
#: Of the tensors. Only the smaller stays in the cache while the other ranks of a core have theirs.
KIBIBYTES = (4, 256)
TIMEOUT = 300


def as_rank(launched: float) -> None:
    import bluefog.numpy as bf
    from bluefog.topology import one_peer_exponential

    bf.init()
    bf.barrier()
    start_up, rank, size = time.time() - launched, bf.rank(), bf.size()
    schedule = one_peer_exponential(size)
    rounds = [schedule.weights(rank, t) for t in range(schedule.period or 1)]
    costs = {"start-up for each rank, ms": 1e3 * start_up / size}
    for kibibytes in KIBIBYTES:
        x, start = np.full(kibibytes << 8, rank, np.float32), time.process_time()
        for step in range(STEPS):
            x = bf.neighbor_allreduce(x, **rounds[step % len(rounds)])
        seconds = (time.process_time() - start) / STEPS
        costs[f"processor time in a step of {kibibytes} KiB, µs"] = 1e6 * seconds
        assert (x == (size - 1) / 2).all()
    process = psutil.Process()
    costs["resident memory, MiB"] = process.memory_info().rss / 2**20
    costs["descriptors"] = process.num_fds()
    ranks = bf.allgather_object(costs)
    if rank == 0:
        print(json.dumps({name: max(it[name] for it in ranks) for name in costs}))


def launch(size: int) -> dict[str, float]:
    """The worst rank's costs."""
    command = ["bfrun", "-np", str(size), sys.executable, __file__, str(time.time())]
    job = subprocess.run(command, stdout=subprocess.PIPE, timeout=TIMEOUT, check=True)
    return dict(json.loads(job.stdout))


def main() -> None:
    runs = [{f"{size} ranks": launch(size) for size in SIZES} for _ in range(ROUNDS)]
    few, *others = runs[0]
    rows = [
        (cost, {job: statistics.median(run[job][cost] for run in runs) for job in runs[0]})
        for cost in runs[0][few]
    ]
    publish("The cost of a rank", rows, [(many, few) for many in others])


if __name__ == "__main__":
    as_rank(float(sys.argv[1])) if sys.argv[1:] else main()
