"""Models the time of a step on a slow link, for a model of GPT-2's size.

The benchmark's own model is so small that only the round trip would count. So `simulate` runs it on
a link that is narrower by the ratio of the two sizes.
"""

from typing import NamedTuple

import torch

import bluefog.torch as bf
from runs import MODELS, Run, set_up
from train_language_model import GPT

#: GPT-2's parameters, and the seconds of computation that a step is taken to need.
PARAMETERS, STEP_TIME = 124e6, 0.5
#: The steps between these two are timed. They hold whole rounds of every setting.
FIRST, LAST = 50, 100


class Link(NamedTuple):
    bits_a_second: float
    round_trip: float


LINKS = {"1 Gbit/s": Link(1e9, 0.001), "100 Mbit/s, 50 ms": Link(1e8, 0.05)}


def _program(run: Run, steps: int) -> None:
    model, [optimizer], _ = set_up(run)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()


def seconds_a_step(run: Run, link: Link) -> float:
    size = sum(parameter.numel() for parameter in GPT(*MODELS[run.text]).parameters())
    first, last = (
        bf.simulate(
            run.ranks,
            _program,
            run,
            steps,
            step_time=STEP_TIME,
            latency=link.round_trip / 2,
            bandwidth=link.bits_a_second * size / PARAMETERS,
        ).seconds
        for steps in (FIRST, LAST)
    )
    return (last - first) / (LAST - FIRST)
