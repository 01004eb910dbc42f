"""Measures an idle rank's CPU use, and the growth of a rank's memory over many operations."""

import time

import numpy as np
import psutil

import bluefog.numpy as bf
from bluefog.topology import ring

IDLE_SECONDS = 3
OPERATIONS = 100_000


def worst(value: float) -> float:
    return float(bf.allgather(np.array([value])).max())


def idle_percent() -> float:
    bf.barrier()
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    return worst(100 * (time.process_time() - start) / IDLE_SECONDS)


def growth(operations: int, size: int) -> float:
    """KiB of resident memory that `operations` exchanges of `size` bytes add."""
    x, before = np.ones(size // 4, np.float32), psutil.Process().memory_info().rss
    for _ in range(operations):
        x = bf.neighbor_allreduce(x)
    assert np.allclose(x, 1, rtol=0.01)
    del x
    return worst((psutil.Process().memory_info().rss - before) / 1024)


if __name__ == "__main__":
    bf.init()
    bf.set_topology(ring(bf.size()))
    worst(0)
    growth(1000, 4096)
    operations = OPERATIONS if bf.size() <= 4 else OPERATIONS // 100
    figures = [f"{growth(operations, 4096):,.0f} KiB more after {operations:,} operations"]
    # Only now, since large results go back to the system later, which would hide a leak.
    figures += [f"{growth(100, 1 << 20):,.0f} KiB for buffers at 1 MiB on a ring"]
    figures += [f"idle {idle_percent():.2f}% of a core"]
    bf.win_create(np.ones(1), "idle")
    figures += [f"{idle_percent():.2f}% with a window"]
    if bf.rank() == 0:
        print(f"{bf.size()} ranks: {'; '.join(figures)}")
