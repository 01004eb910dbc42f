"""Measures the overhead of `GossipOptimizer` in a step of a Transformer with 200 small tensors.

The overhead is the calling thread's CPU time in the forward hook and in `step()`. It leaves out the
inner optimizer's step, and the wait for the exchange, during which the sums are done.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import bluefog.torch as bf
from bluefog._gossip.exchanges import Exchanges
from bluefog.torch._step.hooks import _ForwardHook
from timing import WORLD, report
from trainers import regression

WIDTH, LAYERS, BATCH, TOKENS = 64, 16, 8, 32
STEPS = 100
CASES = {
    "drift_corrected": ("drift_corrected", "never"),
    "adapt_then_combine": ("adapt_then_combine", "never"),
    "adapt_with_combine": ("adapt_with_combine", "never"),
    "adapt_with_combine, overlapping": ("adapt_with_combine", "always"),
}


def transformer() -> nn.Module:
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        for _ in range(LAYERS)
    ]
    ends = [[nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)] for _ in range(2)]
    return nn.Sequential(*ends[0], *layers, *ends[1])


class Meter:
    def __init__(self) -> None:
        self.seconds = 0.0

    def counting(self, owner: object, method: str, sign: int) -> Any:
        """A block in which the time in that method is added, or taken away."""
        original: Callable[..., object] = getattr(owner, method)

        def timed(*args: object, **kwargs: object) -> object:
            start = time.thread_time()
            result = original(*args, **kwargs)
            self.seconds += sign * (time.thread_time() - start)
            return result

        return patch.object(owner, method, timed)


def measure(algorithm: str, overlap: str) -> dict[str, float]:
    os.environ["BLUEFOG_OVERLAP"] = overlap
    bf.init()
    model, loss, meter = transformer(), regression(BATCH, TOKENS, WIDTH), Meter()
    assert len(list(model.parameters())) == 200
    inner = torch.optim.AdamW(model.parameters())
    corrects = algorithm == "drift_corrected"
    optimizer = bf.GossipOptimizer(inner, model, algorithm=algorithm, drift_correction=corrects)
    steps, shares = [], []
    with (
        meter.counting(_ForwardHook, "__call__", 1),
        meter.counting(optimizer, "step", 1),
        meter.counting(inner, "step", -1),
        meter.counting(Exchanges, "wait_for", -1),
    ):
        for _ in range(STEPS):
            meter.seconds, start = 0.0, time.perf_counter()
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
            steps.append(time.perf_counter() - start)
            shares.append(meter.seconds)
    inner.param_groups[0]["lr"] = 0
    loss(model).backward()
    optimizer.step()
    assert bf.consensus_distance(model) < 1e-6, f"{algorithm} does not average the two models"
    bf.shutdown()
    step, share = (1e3 * statistics.median(times) for times in (steps, shares))
    return {"step": step, "wrapper": share, "percent": 100 * share / step}


if __name__ == "__main__":
    rows = ((name, measure(*case)) for name, case in CASES.items())
    report(f"A step of the Transformer at {WORLD.size} ranks", rows, unit="milliseconds")
