"""Tracks this process's wrapped optimizers, for functions that get only a model or a wrapper."""

from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bluefog.torch._optimizer.stepper import Stepper
from bluefog.torch._step.parameter_set import local_tensors, with_exclusions
from bluefog.torch._tensors.private_api import is_ignored_by_ddp
from bluefog.torch._tensors.shards import shard_of

steppers: WeakSet[Stepper] = WeakSet()
#: For each parameter, the `attackers` of the last algorithm to train it. It outlives the optimizer.
attackers = WeakIdKeyDictionary()


def register(stepper: Stepper) -> None:
    steppers.add(stepper)
    for parameter in stepper.inner.parameters.own():
        attackers[parameter] = stepper.algorithm.attackers


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    """None for an optimizer that is not wrapped."""
    # Accelerate and Lightning hand the program a proxy, which shares the state of its `optimizer`.
    behind = getattr(optimizer, "optimizer", None)
    is_proxy = isinstance(behind, Optimizer) and behind.state is getattr(optimizer, "state", None)
    wanted = id(optimizer), id(behind if is_proxy else optimizer)
    return next((it for it in steppers if id(it.inner.wrapper) in wanted), None)


def local_among(parameters: Iterable[Tensor]) -> set[Tensor]:
    """The parameters among these that are excluded from mixing."""
    models = (model for it in steppers for model in it.inner.parameters.models)
    local = local_tensors([*with_exclusions, *models])
    # Only an optimizer knows of those that are in no model.
    local = local.union(*(it.inner.parameters.local for it in steppers if it.hooks.are_attached))
    return {p for p in parameters if shard_of(p) in local or is_ignored_by_ddp(p)}
