"""A rank's program for tests that kill or freeze ranks: every kind of call, each result checked.

It runs until the file `stop` exists, and prints what it has seen as one line of JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import bluefog.numpy as bf

length = int(sys.argv[1])
bf.init()
rank, size = bf.rank(), bf.size()
heard, sums = [], []
bf.on_rank_lost(heard.append)
x, shared = np.full(length, float(rank)), np.full(length // 8, float(rank))
bf.win_create(shared, "w")
Path(f"pid{rank}").write_text(str(os.getpid()))
Path(f"host{rank}").write_text(os.uname().nodename)
Path(f"ready{rank}").touch()

longest, is_over = 0.0, False
while not is_over:
    start = time.monotonic()
    # Each element must stay a weighted average of the ranks' numbers.
    for mixed in (bf.neighbor_allreduce_(x), bf.win_update("w", require_mutex=True)):
        assert mixed.min() >= 0
        assert mixed.max() <= size - 1 + 1e-9
    with bf.win_mutex("w"):
        bf.win_put(shared, "w")
    # Each bit shows one rank's part.
    votes = np.full(length, 1 << rank)
    votes[0] = os.path.exists("stop")
    bf.allreduce_(votes, average=False)
    assert (votes[1:] == votes[1]).all()
    assert votes[1] >> rank & 1
    sums.append(int(votes[1]))
    longest, is_over = max(longest, time.monotonic() - start), votes[0] > 0
    Path(f"among{rank}_{int(votes[1]).bit_count()}").touch()

alive = bf.alive_ranks()
x = np.full(4, float(rank))
for _ in range(300):
    x = bf.neighbor_allreduce(x)
report = {"alive": alive, "heard": heard[-1:], "longest": longest, "mean": x[0]}
print(json.dumps(report | {"sums": hash(tuple(sums))}))
