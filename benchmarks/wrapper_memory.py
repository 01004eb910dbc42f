"""Measures the peak resident memory that `GossipOptimizer` adds, for the 25M-parameter MLP."""

import ctypes
import gc
import os
import re
import time
from pathlib import Path

from mpi4py import MPI

import bluefog.torch as bf
from bluefog.topology import Schedule, complete, one_peer_exponential, ring
from timing import WORLD, report
from trainers import Trainer, alone, mlp, ours, regression, sgd
from training import ALGORITHMS, DEPTH, WIDTH

M_MMAP_THRESHOLD = -3


def peak(trainer: Trainer) -> float:
    """In MiB, over enough steps for the overlap to have begun."""
    gc.collect()
    # Until the pool has given back the last optimizer's blocks.
    time.sleep(6)
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(4):
        trainer.step(regression(1, WIDTH))
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def measure(topology: Schedule, base: float) -> dict[str, float]:
    peaks = {
        name: peak(ours(mlp(WIDTH, DEPTH), sgd, algorithm=name, topology=topology))
        for name in ALGORITHMS
    }
    extra = {name: WORLD.allreduce(it - base, MPI.MAX) for name, it in peaks.items()}
    return extra | {"the parameters": 4 * DEPTH * WIDTH * (WIDTH + 1) / 2**20}


if __name__ == "__main__":
    # Or else glibc keeps freed tensors for reuse, and the peak depends on its luck.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    # The case that needs the most, whatever this machine would choose.
    os.environ["BLUEFOG_OVERLAP"] = "always"
    bf.init()
    size, base = bf.size(), peak(alone(mlp(WIDTH, DEPTH), sgd))
    graphs = {"one peer": one_peer_exponential, "ring": ring, "complete": complete}
    rows = ((name, measure(graph(size), base)) for name, graph in graphs.items())
    report(f"Extra memory at {size} ranks", rows, unit="MiB")
