"""Saves and loads an optimizer's *record*: its class, its `state_dict()` and its current step."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._values import is_function
from bluefog.torch._optimizer.registry import stepper_of
from bluefog.torch._step.parameter_set import as_optimizer, parameters_of
from bluefog.torch._tensors.shards import with_local_state, with_sharded_state
from bluefog.torch.algorithms import Change, PushSum

Record: TypeAlias = dict[str, Any]


def as_optimizers(given: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    if given is None:
        return []
    return [as_optimizer(each) for each in (given if isinstance(given, Iterable) else [given])]


def fit_push_sum(optimizer: Optimizer, record: Record, weights: Mapping[Tensor, float]) -> None:
    """Give each bucket the p that its parameters were saved with, however they were grouped."""
    gossip = record["state"].get("gossip", {})
    if "p" in gossip and (stepper := stepper_of(optimizer)):
        buckets = stepper.gossip.buckets() if isinstance(stepper.algorithm, PushSum) else ()
        found = [[weights.get(p, 1.0) for p in bucket.tensors] or [1.0] for bucket in buckets]
        if any(not math.isclose(min(ps), max(ps)) for ps in found):
            raise CheckpointError(
                "parameters that were saved with different push-sum weights now share a bucket; "
                "resume with the same BLUEFOG_FUSION_THRESHOLD and the same frozen parameters"
            )
        gossip["p"] = [ps[0] for ps in found]


def record_of(optimizer: Optimizer) -> Record:
    """The record omits hyperparameters that are functions. A load leaves those alone."""
    state = dict(with_local_state(optimizer.state_dict(), parameters_of(optimizer)))
    groups = [{k: v for k, v in it.items() if not is_function(v)} for it in state["param_groups"]]
    record: Record = {"class": type(optimizer).__name__, "state": state | {"param_groups": groups}}
    if stepper := stepper_of(optimizer):
        step = stepper.current
        record["step"] = {"backward_runs": step.backward_runs, "has_combined": step.has_combined}
    return record


def load_record(optimizer: Optimizer, record: Record) -> None:
    """Load the record. Unlike `resume`, this can be undone, by loading an earlier record."""
    state = record["state"]
    if not stepper_of(optimizer):
        state = {name: value for name, value in state.items() if name != "gossip"}
    groups = [dict(group) for group in state["param_groups"]]
    for group, own in zip(groups, optimizer.param_groups, strict=False):
        group |= {name: value for name, value in own.items() if is_function(value)}
    state = with_sharded_state(state | {"param_groups": groups}, parameters_of(optimizer))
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

    Collective, and cannot be undone.
    """
    if not (stepper := stepper_of(optimizer)):
        return
    stepper.rewind(Change.PARAMETERS)
    if "step" in record:
        stepper.load_state_dict(record["state"]["gossip"])
        stepper.current.backward_runs = record["step"]["backward_runs"]
        stepper.current.has_combined = record["step"]["has_combined"]
