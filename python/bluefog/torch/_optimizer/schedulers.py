"""Brings learning-rate schedulers and `GradScaler`s up to date after `join`.

These *followers* advance with an optimizer's steps, and so fall behind on a rank that waits.
"""

import gc
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bluefog._group.drain import copy_state
from bluefog.errors import MismatchError
from bluefog.torch._optimizer.stepper import Stepper
from bluefog.torch._tensors.private_api import stages_of


class Rates(NamedTuple):
    """An optimizer's learning rates, by group."""

    values: tuple[float, ...]
    #: Each rate divided by its initial value.
    factors: tuple[float, ...]


def rates_of(optimizer: Optimizer) -> Rates:
    groups, default = optimizer.param_groups, optimizer.defaults.get("lr")
    values = tuple(float(group.get("lr") or 0) for group in groups)
    firsts = (float(group.get("initial_lr", default) or 1) for group in groups)
    factors = (round(value / first, 12) for value, first in zip(values, firsts, strict=True))
    return Rates(values, tuple(factors))


def are_out_of_step(ranks: Iterable[Rates]) -> bool:
    """Whether both the rates and their factors differ. Ranks may start from different rates."""
    return all(len(set(column)) > 1 for column in zip(*ranks, strict=True))


def _followers(stepper: Stepper) -> list[Any]:
    """The optimizer's schedulers, and the `GradScaler`s if the ranks are replicas. An optimizer has
    no reference to either, so only the garbage collector can find them."""
    kinds = (LRScheduler, GradScaler) if stepper.algorithm.keeps_replicas else LRScheduler
    found = [it for it in gc.get_objects() if issubclass(type(it), kinds)]
    nested = {id(stage) for it in found for stage in stages_of(it)}
    owners = id(stepper.inner.wrapper), id(stepper.inner.plain)
    return [
        it
        for it in found
        if id(it) not in nested
        and (isinstance(it, GradScaler) or id(getattr(it, "optimizer", None)) in owners)
    ]


def _position(follower: Any) -> tuple[str, str]:
    is_scaler = isinstance(follower, GradScaler)
    place = follower.state_dict() if is_scaler else getattr(follower, "last_epoch", None)
    return type(follower).__name__, repr([place, *map(_position, stages_of(follower))])


def catch_up(stepper: Stepper, progress: Mapping[int, Any], objects: Iterable[object]) -> None:
    """Collective. Copy the followers that differ between the ranks, but for `join`'s `objects`."""
    if len(set(map(type, followers := _followers(stepper)))) < len(followers):
        # Two followers share a class, so one of them may be uncollected garbage.
        del followers
        gc.collect()
        followers = _followers(stepper)
    group, passed = stepper.group, set(map(id, objects))
    own = [(_position(it), it) for it in followers if id(it) not in passed]
    reports = group.gather_by_rank([position for position, _ in own]).values()
    common = set.intersection(*map(set, reports))
    apart = [[it[0] for it in positions if it not in common] for positions in reports]
    # A kind that only some ranks have belongs to something else, or is garbage.
    for kind in sorted(set.intersection(*map(set, apart))):
        if any(kinds.count(kind) > 1 for kinds in apart):
            raise MismatchError(
                f"join cannot match the ranks' several objects of type {kind}; "
                "pass each by name, as in bf.join(warmup=warmup, decay=decay)"
            )
        [follower] = [it for place, it in own if place[0] == kind and place not in common]
        group.from_furthest(progress, partial(copy_state, follower, group))


def check_rates(stepper: Stepper) -> None:
    """Collective, in the first step after a `join` that has left the ranks' learning rates apart.

    By now the program may have set the rates from the epoch. If they still differ, it sets them
    from its own count of steps, and the ranks that joined early would stay behind for good.
    """
    own, name = rates_of(stepper.inner.plain), f"{stepper.gossip.name}.rates"
    ranks = stepper.group.gather_by_rank(own, name)
    if are_out_of_step(ranks.values()):
        rates = {rank: theirs.values for rank, theirs in ranks.items()}
        raise MismatchError(
            f"the ranks' learning rates differ after join: {rates}; pass what sets them, "
            "as in bf.join(scheduler=scheduler), or compute them from the epoch"
        )
