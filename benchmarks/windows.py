"""Times `win_put` and then `win_update` on a directed ring, against `neighbor_allreduce`."""

import torch

import bluefog.torch as bf
from peers import chosen_sizes, sample
from timing import WORLD, medians, report, size_name


def measure(size: int) -> dict[str, float]:
    x, y = sample(WORLD.rank, size), sample(WORLD.rank, size)
    bf.win_create(x, "x")

    def through_window() -> None:
        bf.win_put(x, "x")
        bf.win_update("x")

    def gossip() -> None:
        nonlocal y
        y = bf.neighbor_allreduce(y)

    bf.win_put(x, "x")
    bf.barrier()
    gossip()
    torch.testing.assert_close(y, (x + sample(WORLD.rank - 1, size)) / 2)
    torch.testing.assert_close(bf.win_update("x"), y)
    bf.barrier()
    times = medians({"put and update": through_window, "neighbor_allreduce": gossip})
    bf.win_free("x")
    return times


if __name__ == "__main__":
    bf.init(lambda size: bf.RingGraph(size, connect_style=2))
    rows = ((size_name(size), measure(size)) for size in chosen_sizes(__doc__))
    report(f"Windows at {WORLD.size} ranks", rows, [("put and update", "neighbor_allreduce")])
