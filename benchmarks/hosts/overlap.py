"""Measures how much of a transfer `adapt_with_combine` hides behind an equally long computation."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import bluefog.torch as bf
from bluefog.topology import one_peer_exponential
from peers import all_libraries
from shaped import DEPTH, LINK, ROUNDS, WIDTH
from timing import WORLD, milliseconds, report
from trainers import checked_steps, mlp, ours, regression
from training import ALGORITHMS

SQUARE = torch.ones(256, 256)


def multiply(times: float) -> None:
    for _ in range(round(times)):
        SQUARE @ SQUARE


def measure(work: Callable[[float], None], amount: float) -> dict[str, float]:
    """The step does some `work` between its passes, and the first `amount` is a guess."""
    model, plain = mlp(WIDTH, DEPTH), regression(1, WIDTH)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()

    def loss(model: nn.Module) -> Tensor:
        result = plain(model)
        work(amount)
        return result

    schedule = one_peer_exponential(WORLD.size)
    wrappers = {name: partial(ours, algorithm=name, topology=schedule) for name in ALGORITHMS}
    actions = checked_steps(model, loss, wrappers)
    actions["transfer"] = partial(bf.neighbor_allreduce_, flat, **schedule.weights(WORLD.rank, 0))
    transfer = milliseconds({"transfer": actions["transfer"]}, 3)["transfer"]
    for _ in range(3):
        amount *= transfer / milliseconds({"alone": actions["alone"]}, 3)["alone"]
    times = milliseconds(actions, ROUNDS)
    hidden = times["alone"] + times["transfer"] - times["adapt_with_combine"]
    return times | {"percent hidden": 100 * hidden / times["transfer"]}


if __name__ == "__main__":
    with all_libraries():
        kinds = {
            "on the hosts' cores": (multiply, 100.0),
            "asleep, as for a GPU": (time.sleep, 0.1),
        }
        rows = ((name, measure(*kind)) for name, kind in kinds.items())
        report(f"Overlap at {LINK}", rows, unit="milliseconds")
