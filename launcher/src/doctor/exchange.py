"""The job that `bfrun doctor` starts: times an exchange between rank 0 and each other rank."""

import json
import statistics
import time

import numpy as np

import bluefog.numpy as bf

LARGE = 4 << 20
BUDGET = 0.2


def seconds(peer, size, most):
    """The median time of one averaging step with `peer`."""
    array = np.full(size // 4, bf.rank(), np.float32)
    times = []
    while len(times) < most:
        # Both ends learn the mean time so far, so both stop at the same step.
        array[0] = sum(times[1:])
        start = time.perf_counter()
        mixed = bf.pair_gossip(array, peer)
        times.append(time.perf_counter() - start)
        if mixed[-1] != (bf.rank() + peer) / 2:
            raise SystemExit(f"rank {bf.rank()} got wrong values from rank {peer}")
        if mixed[0] > BUDGET:
            break
    return statistics.median(times[1:])


def measure(peer):
    latency, large = seconds(peer, 8, 200), seconds(peer, LARGE, 20)
    return {"latency_us": latency * 1e6, "megabytes_per_second": LARGE / large / 1e6}


bf.init()
if bf.rank() == 0:
    print(json.dumps([measure(peer) for peer in range(1, bf.size())]))
else:
    measure(0)
