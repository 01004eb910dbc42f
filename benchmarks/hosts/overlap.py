"""Measures how much of a transfer hides behind a computation that is twice as long."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import bluefog.torch as bf
from bluefog.topology import one_peer_exponential
from bluefog.torch.algorithms import AdaptThenCombine, DriftCorrected
from peers import all_libraries
from shaped import LINK, ROUNDS, WIDTH
from timing import WORLD, milliseconds, report
from trainers import Wrapper, checked_steps, mlp, ours, regression

#: As many parameters as in the other benchmarks, in the many layers that real models have.
NARROW, DEEP = WIDTH // 4, 64
SQUARE = torch.ones(128, 128)


def multiply(times: float) -> None:
    for _ in range(round(times)):
        SQUARE @ SQUARE


def wrappers() -> dict[str, Wrapper]:
    gossip = partial(ours, topology=one_peer_exponential(WORLD.size))
    default, plain = (
        lambda *given, kind=kind, **more: gossip(*given, algorithm=kind(overlap=True), **more)
        for kind in (DriftCorrected, AdaptThenCombine)
    )
    return {
        "the default": gossip,
        "the default, overlap": default,
        "the default, backward_and_step": partial(default, is_fused=True),
        "adapt_then_combine, overlap": plain,
        "adapt_then_combine, backward_and_step": partial(plain, is_fused=True),
        "adapt_with_combine": partial(gossip, algorithm="adapt_with_combine"),
    }


def measure(work: Callable[[float], None], amount: float, forward: float) -> dict[str, float]:
    """Each layer does some `work`, of which the share `forward` is in that pass. The first
    `amount` is a guess."""
    model = mlp(NARROW, DEEP)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()

    def add_work(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        work(amount * forward)
        output.register_hook(lambda _: work(amount * (1 - forward)))
        # Without this, no gradient would reach the first layers.
        return output / 8 + inputs[0]

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(add_work)
    actions = checked_steps(model, regression(1, NARROW), wrappers())
    weights = one_peer_exponential(WORLD.size).weights(WORLD.rank, 0)
    transfer = {"transfer": partial(bf.neighbor_allreduce_, flat, **weights)}
    goal = 2 * milliseconds(transfer, 3)["transfer"]
    for _ in range(3):
        amount *= goal / milliseconds({"alone": actions["alone"]}, 1)["alone"]
    times = milliseconds(actions | transfer, ROUNDS)
    alone, sent = times.pop("alone"), times.pop("transfer")
    hidden = {name: 100 * (1 - (step - alone) / sent) for name, step in times.items()}
    return {"alone, ms": alone, "transfer, ms": sent} | hidden


if __name__ == "__main__":
    with all_libraries():
        kinds = {
            "asleep, a third forward": (time.sleep, 0.001, 1 / 3),
            "asleep, all forward": (time.sleep, 0.001, 1),
            "on the cores, a third forward": (multiply, 30, 1 / 3),
        }
        rows = ((name, measure(*kind)) for name, kind in kinds.items())
        report(f"The transfer that is hidden at {LINK}", rows, unit="percent")
