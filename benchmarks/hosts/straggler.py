"""Measures the ranks' pace while some steps take five times as long.

The computation is a sleep, since a busy straggler would take the others' cores.
"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

from mpi4py import MPI
from torch import Tensor, nn

from bluefog.topology import ring
from bluefog.torch.algorithms import DriftCorrected
from peers import all_libraries
from shaped import LINK
from timing import WORLD, Action, report
from trainers import Wrapper, checked_steps, ddp, mlp, ours, regression

WIDTH, DEPTH = 64, 4
#: Seconds.
COMPUTATION = 0.05
SLOWDOWN = 5
STEPS, ROUNDS = 60, 3
#: How often a rank's step is slow, under random delays.
CHANCE = 0.1
ASYNCHRONOUS = ("win_put", "pull_get", "push_sum")
#: Of the mean model on a ring: if every neighbour's value is a step old, and if half are a step on.
PACES = 1 / (1 + 2 / 3), 1 / (1 - 1 / 3)
IS_STRAGGLER = WORLD.rank == WORLD.size - 1


def pace(step: Action, delay: Callable[[], float], steps: int) -> float:
    """This rank's steps a second."""
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(steps):
        time.sleep(delay())
        step()
    return steps / (time.perf_counter() - start)


def one_round(step: Action, in_step: bool, seed: int) -> tuple[float, float, float]:
    even = WORLD.allreduce(pace(step, lambda: 0, STEPS), MPI.MIN)
    extra, chance = (SLOWDOWN - 1) / even, random.Random(seed * WORLD.size + WORLD.rank)
    steps = STEPS // SLOWDOWN if IS_STRAGGLER or in_step else STEPS
    beside = pace(step, lambda: extra * IS_STRAGGLER, steps)
    beside = WORLD.allreduce(float("inf") if IS_STRAGGLER else beside, MPI.MIN)
    delayed = pace(step, lambda: extra * (chance.random() < CHANCE), STEPS)
    return even, beside / even, WORLD.allreduce(delayed) / WORLD.size / even


def measure(step: Action, in_step: bool) -> dict[str, float]:
    rounds = [one_round(step, in_step, seed) for seed in range(ROUNDS)]
    names = "steps a second", "beside a slow rank", "random delays"
    return dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def loss(model: nn.Module) -> Tensor:
    result = regression(1, WIDTH, scale=1 / 30)(model)
    time.sleep(COMPUTATION)
    return result


if __name__ == "__main__":
    with all_libraries():
        waiting: dict[str, Wrapper] = {"DDP": ddp, "the default": ours}
        others: dict[str, Wrapper] = {
            "max_wait": partial(ours, algorithm=DriftCorrected(max_wait=COMPUTATION)),
            **{it: partial(ours, algorithm=it, topology=ring(WORLD.size)) for it in ASYNCHRONOUS},
        }
        # Many short steps, so that what is still on its way hardly counts in the check. Ranks
        # that do not wait count unequally in the mean, by how their steps happen to fall.
        steps = checked_steps(mlp(WIDTH, DEPTH), loss, waiting | others, 30, PACES, 0.2)
        rows = ((name, measure(steps[name], name in waiting)) for name in waiting | others)
        report(f"Stragglers at {LINK}", rows, unit="shares of the usual pace")
