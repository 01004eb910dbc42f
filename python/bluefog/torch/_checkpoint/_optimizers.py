"""All that an optimizer needs to go on exactly, which is a little more than its `state_dict()`."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from bluefog.torch._optimizer import GossipOptimizer, as_optimizer

Record: TypeAlias = dict[str, Any]


def as_optimizers(given: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    if given is None:
        return []
    return [as_optimizer(each) for each in (given if isinstance(given, Iterable) else [given])]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settle(optimizer: Optimizer) -> None:
    """Bring in what is under way. All ranks have stopped stepping."""
    if isinstance(optimizer, GossipOptimizer):
        optimizer._exchanges.raise_failure(wait=True)
        optimizer._algorithm.settle(optimizer._current)


def weights_of(optimizer: Optimizer) -> Iterable[tuple[Tensor, float]]:
    if not isinstance(optimizer, GossipOptimizer):
        return ()
    return optimizer._algorithm.weights(optimizer._current)


def record_of(optimizer: Optimizer) -> Record:
    record: Record = {"class": type(optimizer).__name__, "state": optimizer.state_dict()}
    if isinstance(optimizer, GossipOptimizer):
        step = optimizer._current
        record["step"] = {"backward_runs": step.backward_runs, "has_combined": step.has_combined}
    return record


def load_record(optimizer: Optimizer, record: Record) -> None:
    """Loading an earlier record undoes this."""
    state = record["state"]
    if not isinstance(optimizer, GossipOptimizer):
        state = {name: value for name, value in state.items() if name != "gossip"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        optimizer.load_state_dict(state)
    # torch casts all state to its parameter's dtype, which would change NAdam's and ASGD's steps.
    numbers = (number for group in state["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
        for name, saved in state["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
                optimizer.state[parameter][name] = saved.to(loaded.device)


def resume(optimizer: Optimizer, record: Record) -> None:
    """Forget the step under way and what neighbours have sent, and take up the saved step.

    Collective, and for good.
    """
    if not isinstance(optimizer, GossipOptimizer):
        return
    optimizer._rewind()
    step = optimizer._current
    optimizer._algorithm.restart(step)
    if "step" in record:
        optimizer._load_gossip(record["state"]["gossip"])
        step.backward_runs = record["step"]["backward_runs"]
        step.has_combined = record["step"]["has_combined"]
