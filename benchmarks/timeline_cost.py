"""Measures the time that recording a timeline adds to a step, including its writer thread."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import bluefog.torch as bf
import wrapper_time
from bluefog.common.util import env
from many_tensors import tensors_of
from timing import WORLD, Action, medians, report
from trainers import Loss, Trainer, mlp, regression, sgd

#: Seconds of steps in a row. The file is written 40 times a second, so this spans several writes.
BLOCK = 0.1

#: Prepares a step, after `init`.
Workload = Callable[[], Action]


def training(model: nn.Module, loss: Loss) -> Action:
    optimizer = bf.GossipOptimizer(
        sgd(list(model.parameters())), model, algorithm="adapt_then_combine"
    )
    optimizer.turn_on_timeline()
    return partial(Trainer(model, model, optimizer).step, loss)


def transformer() -> Action:
    width, tokens, _ = wrapper_time.SIZES["tiny"]
    return training(wrapper_time.transformer(width), regression(wrapper_time.BATCH, tokens, width))


def many_tensors() -> Action:
    xs = tensors_of(WORLD.rank)
    return lambda: list(map(bf.wait, [bf.neighbor_allreduce_nonblocking_(x) for x in xs]))


WORKLOADS: dict[str, Workload] = {
    "MLP, 4 layers of 64": lambda: training(mlp(64, 4), regression(32, 64)),
    "MLP, 4 layers of 1,024": lambda: training(mlp(1024, 4), regression(32, 1024)),
    "Transformer, 200 tensors": transformer,
    "ResNet-50's 161 tensors, gossip alone": many_tensors,
    "4 bytes, gossip alone": lambda: partial(bf.neighbor_allreduce, torch.ones(1)),
}


class Blocks:
    """Runs blocks of steps. It starts bluefog again when the timeline is to change, which falls in
    the call that warms a turn up."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.restart("")
        start = time.perf_counter()
        for _ in range(5):
            self.step()
        self.steps = WORLD.bcast(int(5 * BLOCK / (time.perf_counter() - start)) + 1)

    def restart(self, prefix: str) -> None:
        bf.shutdown()
        with env(BLUEFOG_TIMELINE=prefix):
            bf.init()
        self.prefix, self.step = prefix, self.workload()
        self.step()

    def run(self, prefix: str) -> None:
        if prefix != self.prefix:
            self.restart(prefix)
        for _ in range(self.steps):
            self.step()


def measure(workload: Workload) -> dict[str, float]:
    blocks = Blocks(workload)
    with tempfile.TemporaryDirectory() as folder:
        times = medians({"off": partial(blocks.run, ""), "on": partial(blocks.run, f"{folder}/")})
        bf.shutdown()
        with Path(folder, f"{WORLD.rank}.json").open() as file:
            calls = sum('"ph": "b", "name": "MPI_' in line for line in file)
        assert calls >= blocks.steps, "the timeline lacks calls"
    return {name: time / blocks.steps for name, time in times.items()}


if __name__ == "__main__":
    rows = ((name, measure(workload)) for name, workload in WORKLOADS.items())
    report(f"A step at {WORLD.size} ranks, by the timeline", rows, [("on", "off")])
