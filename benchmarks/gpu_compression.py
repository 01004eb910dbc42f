"""Times the exchange of GPT-2's parameters on a ring of GPUs, with and without compression.

A step is SGD's update by a fixed gradient, so that there is always a change to encode.
"""

from functools import partial

import torch

import bluefog.torch as bf
from gpu_models import text
from gpu_rank import Row, started
from gpu_training import Trainers
from timing import WORLD, Action
from trainers import Trainer, ours

COMPRESSIONS = ("bfloat16", "int8", "top_k")


def update(trainer: Trainer) -> Action:
    torch.manual_seed(WORLD.rank)
    for parameter in trainer.model.parameters():
        parameter.grad = torch.randn_like(parameter)
    assert trainer.optimizer
    return trainer.optimizer.step


def measure(trainers: Trainers, compression: str) -> Row:
    wrap = partial(ours, algorithm="adapt_then_combine", compression=compression)
    trainers.add("compressed", wrap)
    return trainers.milliseconds()


if __name__ == "__main__":
    with started(__doc__) as (bench, _):
        # The last two need a static and symmetric graph.
        bf.set_topology(bf.RingGraph(WORLD.size))
        task = text(bench.device)._replace(make_optimizer=partial(torch.optim.SGD, lr=0.01))
        trainers = Trainers(bench, task, update)
        trainers.add("float32", partial(ours, algorithm="adapt_then_combine"))
        cases = {name: partial(measure, trainers, name) for name in COMPRESSIONS}
        title = f"An update and exchange of GPT-2 at {WORLD.size} ranks"
        bench.table(title, "milliseconds", cases, ("compressed adds", "float32 adds"))
