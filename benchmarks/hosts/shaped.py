"""Shared settings of the benchmarks between hosts. `run_cluster.py` passes each the link's rate."""

import sys
from contextlib import AbstractContextManager

import psutil

from peers import all_libraries
from tables import link_name

#: In Mbit/s.
RATE = int(sys.argv[1])
BYTES_PER_SECOND = RATE * 1e6 / 8
LINK = link_name(RATE)
ROUNDS = 9 if RATE >= 1000 else 3
#: Of the MLP, which has 16 MiB of parameters on a fast link and 4 MiB on a slow one.
WIDTH, DEPTH = 1024 if RATE >= 1000 else 512, 4
NETWORK = "10.77.0."


def on_the_link() -> AbstractContextManager[None]:
    (interface,) = (
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(it.address.startswith(NETWORK) for it in addresses)
    )
    return all_libraries(interface=interface)
