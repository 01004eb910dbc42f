"""Shared settings of the benchmarks between hosts. `run_cluster.py` passes each the link's rate."""

import sys

from tables import link_name

#: In Mbit/s.
RATE = int(sys.argv[1])
BYTES_PER_SECOND = RATE * 1e6 / 8
LINK = link_name(RATE)
ROUNDS = 9 if RATE >= 1000 else 3
#: Of the MLP, which has 16 MiB of parameters on a fast link and 4 MiB on a slow one.
WIDTH, DEPTH = 1024 if RATE >= 1000 else 512, 4
