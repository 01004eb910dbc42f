"""Measures the training time until the mean model gets 95% of the test digits right.

Each rank has its own labels, as in examples/train_digits.py. The clock stops for each test.
"""

import copy
import math
import statistics
import time
from functools import partial

import torch
from mpi4py import MPI
from torch import Tensor, nn

import bluefog.torch as bf
from peers import all_libraries
from shaped import LINK
from timing import WORLD, report
from train_digits import BATCH_SIZE, accuracy, load_data, make_model, share_of
from trainers import MakeOptimizer, Wrapper, ddp, decent_dp, ours

GOAL = 0.95
SEEDS = 7
STEPS_PER_TEST, MOST_STEPS = 10, 500
WRAPPERS: dict[str, Wrapper] = {
    "drift_corrected": ours,
    "adapt_then_combine, uncorrected": partial(ours, drift_correction=False),
    "DDP": ddp,
    "decent-dp": decent_dp,
}
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "AdamW": partial(torch.optim.AdamW, lr=3e-3),
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-4),
}


def mean_of(model: nn.Module, into: nn.Module) -> nn.Module:
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(bf.allreduce(flat), into.parameters())
    return into


def run(wrap: Wrapper, make: MakeOptimizer, seed: int) -> tuple[float, float]:
    """The seconds and the steps; infinite if it does not get there."""
    torch.manual_seed(seed)
    training, test = load_data()
    own, model = share_of(training, bf.alive_ranks()), make_model()
    spare, seconds = copy.deepcopy(model), 0.0
    trainer = wrap(model, make)

    def loss(model: nn.Module) -> Tensor:
        batch = own.select(torch.randint(len(own.labels), (BATCH_SIZE,)))
        return nn.functional.cross_entropy(model(batch.images), batch.labels, label_smoothing=0.1)

    for steps in range(STEPS_PER_TEST, MOST_STEPS + 1, STEPS_PER_TEST):
        WORLD.Barrier()
        start = time.perf_counter()
        for _ in range(STEPS_PER_TEST):
            trainer.step(loss)
        seconds += WORLD.allreduce(time.perf_counter() - start, MPI.MAX)
        if WORLD.bcast(accuracy(mean_of(model, spare), test) >= GOAL):
            return seconds, steps
    return math.inf, math.inf


if __name__ == "__main__":
    with all_libraries():
        cases = {
            f"{name}, {inner}": partial(run, wrap, make)
            for inner, make in OPTIMIZERS.items()
            for name, wrap in WRAPPERS.items()
        }
        runs = [{name: case(seed) for name, case in cases.items()} for seed in range(SEEDS)]
        rows = []
        for name in cases:
            seconds, steps = zip(*(each[name] for each in runs), strict=True)
            figures = statistics.median(seconds), max(seconds), statistics.median(steps)
            rows.append((name, dict(zip(["seconds", "at worst", "steps"], figures, strict=True))))
        report(f"Time to {GOAL:.0%} on digits at {LINK}", rows, unit="")
