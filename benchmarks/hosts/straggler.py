"""Measures the other ranks' speed while the last rank takes five times as long for a step.

The computation is a sleep, since a busy straggler would take the others' cores.
"""

import statistics
import time
from functools import partial

from mpi4py import MPI
from torch import Tensor, nn

from bluefog.topology import ring
from peers import all_libraries
from shaped import LINK
from timing import WORLD, Action, report
from trainers import Wrapper, checked_steps, ddp, mlp, ours, regression

WIDTH, DEPTH = 128, 4
#: Seconds.
COMPUTATION = 0.05
SLOWDOWN = 5
STEPS, ROUNDS = 20, 5
ASYNCHRONOUS = ("win_put", "pull_get", "push_sum")
#: Of the mean model on a ring: if every neighbour's value is a step old, and if half are a step on.
PACES = 1 / (1 + 2 / 3), 1 / (1 - 1 / 3)
IS_STRAGGLER = WORLD.rank == WORLD.size - 1


def pace(step: Action, delay: float, steps: int) -> float:
    """The steps a second of the slowest of the others."""
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(steps):
        time.sleep(delay)
        step()
    own = float("inf") if IS_STRAGGLER else steps / (time.perf_counter() - start)
    return float(WORLD.allreduce(own, MPI.MIN))


def measure(step: Action, in_step: bool) -> dict[str, float]:
    even, uneven = [], []
    for _ in range(ROUNDS):
        even.append(pace(step, 0, STEPS))
        if IS_STRAGGLER:
            uneven.append(
                pace(step, (SLOWDOWN - 1) / even[-1], STEPS // (1 if in_step else SLOWDOWN))
            )
        else:
            uneven.append(pace(step, 0, STEPS))
    return {"all alike": statistics.median(even), "one slow": statistics.median(uneven)}


def loss(model: nn.Module) -> Tensor:
    result = regression(1, WIDTH, scale=1 / 30)(model)
    time.sleep(COMPUTATION)
    return result


if __name__ == "__main__":
    with all_libraries():
        wrappers: dict[str, Wrapper] = {
            name: partial(ours, algorithm=name, topology=ring(WORLD.size)) for name in ASYNCHRONOUS
        }
        wrappers |= {"adapt_then_combine": ours, "DDP": ddp}
        # Many short steps, so that what is still on its way hardly counts in the check.
        steps = checked_steps(mlp(WIDTH, DEPTH), loss, wrappers, 30, PACES)
        rows = ((name, measure(steps[name], name not in ASYNCHRONOUS)) for name in wrappers)
        report(f"A straggler at {LINK}", rows, [("one slow", "all alike")], "steps a second")
