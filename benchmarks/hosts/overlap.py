"""Measures how much of a transfer hides behind a computation that is twice as long."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import bluefog.torch as bf
from bluefog.topology import base_k
from bluefog.torch.algorithms import AdaptThenCombine, DriftCorrected
from shaped import LINK, RATE
from timing import WORLD, milliseconds, report
from trainers import Wrapper, checked_steps, mlp, ours, regression

#: Real models have many layers.
DEEP = 64
SQUARE = torch.ones(128, 128)


def multiply(times: float) -> None:
    for _ in range(round(times)):
        SQUARE @ SQUARE


def wrappers() -> dict[str, Wrapper]:
    def overlapping(kind: type[AdaptThenCombine], is_fused: bool) -> Wrapper:
        return lambda model, make: ours(model, make, is_fused, algorithm=kind(overlap=True))

    return {
        "the default": ours,
        "the default, overlap": overlapping(DriftCorrected, False),
        "the default, backward_and_step": overlapping(DriftCorrected, True),
        "adapt_then_combine, backward_and_step": overlapping(AdaptThenCombine, True),
        "adapt_with_combine": partial(ours, algorithm="adapt_with_combine"),
    }


def measure(work: Callable[[float], None], amount: float, width: int) -> dict[str, float]:
    """Each layer does some `work`, a third of it in the forward pass. `amount` is a first guess."""
    model = mlp(width, DEEP)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()

    def add_work(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        work(amount / 3)
        output.register_hook(lambda _: work(amount * 2 / 3))
        # Without this, no gradient would reach the first layers.
        return output / 8 + inputs[0]

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(add_work)
    actions = checked_steps(model, regression(1, width), wrappers())
    weights = base_k(WORLD.size).weights(WORLD.rank, 0)
    transfer = {"transfer": partial(bf.neighbor_allreduce_, flat, **weights)}
    goal = 2 * milliseconds(transfer, 3)["transfer"]
    for _ in range(3):
        amount *= goal / milliseconds({"alone": actions["alone"]}, 1)["alone"]
    times = milliseconds(actions | transfer, 3)
    alone, sent = times.pop("alone"), times.pop("transfer")
    hidden = {name: 100 * (1 - (step - alone) / sent) for name, step in times.items()}
    return {"alone, ms": alone, "transfer, ms": sent} | hidden


if __name__ == "__main__":
    bf.init()
    kinds: dict[str, tuple[Callable[[float], None], float, int]] = {
        "4 MiB, asleep": (time.sleep, 0.001, 128)
    }
    if RATE >= 1000:
        kinds = {
            "16 MiB, asleep": (time.sleep, 0.001, 256),
            "64 MiB, asleep": (time.sleep, 0.001, 512),
            "16 MiB, on the core": (multiply, 30, 256),
        }
    rows = ((name, measure(*kind)) for name, kind in kinds.items())
    report(f"The transfer that is hidden at {LINK}", rows, unit="percent")
