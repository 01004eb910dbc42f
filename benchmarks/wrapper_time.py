"""Measures the overhead of `GossipOptimizer` in a step of a Transformer with 200 tensors.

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
from torch import Tensor, nn

import bluefog.torch as bf
from bluefog._gossip.exchanges import Exchanges
from bluefog.torch._step.hooks import _ForwardHook
from timing import WORLD, report
from trainers import Loss, regression

LAYERS, BATCH = 16, 8
#: For each Transformer: its width, the tokens in a sample, and the steps to take.
SIZES = {"tiny": (64, 32, 100), "small": (256, 64, 12)}
CASES = {
    "drift_corrected": ("drift_corrected", "never"),
    "adapt_then_combine": ("adapt_then_combine", "never"),
    "adapt_with_combine": ("adapt_with_combine", "never"),
    "adapt_with_combine, overlapping": ("adapt_with_combine", "always"),
}


def transformer(width: int) -> nn.Module:
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        for _ in range(LAYERS)
    ]
    ends = [[nn.Linear(width, width), nn.LayerNorm(width)] for _ in range(2)]
    model = nn.Sequential(*ends[0], *layers, *ends[1])
    assert len(list(model.parameters())) == 200
    return model


class Scales(nn.Module):
    """Many tensors, and next to no arithmetic."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.scales = nn.ParameterList(torch.ones(64) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.stack(list(self.parameters())).mean(0)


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


def measure(
    model: nn.Module, loss: Loss, count: int, algorithm: str, overlap: str
) -> dict[str, float]:
    """Over `count` steps."""
    os.environ["BLUEFOG_OVERLAP"] = overlap
    bf.init()
    meter = Meter()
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
        for _ in range(count):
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


def for_each_tensor(count: int) -> dict[str, float]:
    loss = regression(64)
    times = {name: measure(Scales(count), loss, 7, *case) for name, case in CASES.items()}
    return {name: 1e3 * it["wrapper"] / count for name, it in times.items()}


if __name__ == "__main__":
    for size, (width, tokens, steps) in SIZES.items():
        loss = regression(BATCH, tokens, width)
        rows = ((name, measure(transformer(width), loss, steps, *it)) for name, it in CASES.items())
        report(f"A step of the {size} Transformer at {WORLD.size} ranks", rows, unit="milliseconds")
    rows = ((f"{count:,} tensors", for_each_tensor(count)) for count in (200, 2_000, 20_000))
    report("The wrapper's time for each tensor", rows)
