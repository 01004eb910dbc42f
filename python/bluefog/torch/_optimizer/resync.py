"""Brings the ranks' optimizers back in step at the end of `join`, if some took fewer steps."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bluefog._gossip.models import broadcast_parameters
from bluefog._group import Group
from bluefog._group.drain import copy_state
from bluefog._group.objects import naming
from bluefog.torch._optimizer.broadcast import copy_hyperparameters, copy_optimizer
from bluefog.torch._optimizer.schedulers import (
    Rates,
    are_out_of_step,
    catch_up,
    check_rates,
    rates_of,
)
from bluefog.torch._optimizer.stepper import Stepper
from bluefog.torch._step.parameter_set import local_tensors
from bluefog.torch._tensors.private_api import stages_of
from bluefog.torch.algorithms import Change

copy_state.register(Optimizer, copy_optimizer)


@copy_state.register
def _copy_module(module: nn.Module, group: Group, root: int) -> None:
    local = set(map(id, local_tensors([module])))
    state = module.state_dict(keep_vars=True)
    shared = {name: it for name, it in state.items() if id(it) not in local}
    broadcast_parameters(group, shared, root)


def _holds_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_code, value.values() if isinstance(value, dict) else value))
    return callable(value) or isinstance(value, Optimizer | LRScheduler)


@copy_state.register
def _copy_scheduler(scheduler: LRScheduler, group: Group, root: int) -> None:
    """Each rank keeps the functions, optimizers and other schedulers that this one refers to."""
    own = scheduler.state_dict()
    plain = {name: it for name, it in own.items() if not _holds_code(it)}
    scheduler.load_state_dict(own | group.broadcast_object(plain, root))
    for stage in stages_of(scheduler):
        _copy_scheduler(stage, group, root)
    # Most schedulers compute the next learning rate from the optimizer's present one.
    copy_hyperparameters(scheduler.optimizer, group, root)


class Position(NamedTuple):
    """How far one rank's optimizer has come."""

    round: int
    passes: int
    rates: Rates


class OptimizerResync:
    """An optimizer as a `Participant` of its group."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def restart(self) -> None:
        self._stepper.restart()

    def position(self) -> Position:
        it = self._stepper
        return Position(it.gossip.round, it.current.earlier_passes, rates_of(it.inner.plain))

    def resync(self, positions: dict[int, Position], objects: Iterable[object]) -> dict[int, int]:
        stepper, is_uneven = self._stepper, len(set(positions.values())) > 1
        stepper.rewind(Change.MEMBERS if is_uneven else Change.EXCHANGES)
        settings = [dict(group) for group in stepper.inner.plain.param_groups]
        if is_uneven and stepper.algorithm.keeps_replicas:
            stepper.group.from_furthest(positions, self._copy_replica)
        stepper.gossip.round, stepper.current.earlier_passes, _ = max(positions.values())
        if len({position[:2] for position in positions.values()}) > 1:
            self._resync_rates(positions, objects, settings)
        period = stepper.choices.period
        return {rank: it.round * period + it.passes for rank, it in positions.items()}

    def _copy_replica(self, root: int) -> None:
        group, inner = self._stepper.group, self._stepper.inner
        # Frozen ones too, since a rank that has waited may not have frozen or thawed with the rest.
        parameters = [p for p in inner.parameters.candidates() if not is_lazy(p)]
        broadcast_parameters(group, parameters, root)
        copy_optimizer(inner.wrapper, group, root)

    def _resync_rates(
        self, positions: dict[int, Position], objects: Iterable[object], own: list[dict[str, Any]]
    ) -> None:
        """`own` holds this rank's hyperparameters from before any copy of a replica."""
        stepper, group, optimizer = self._stepper, self._stepper.group, self._stepper.inner.plain
        if is_behind := are_out_of_step([it.rates for it in positions.values()]):
            # Restore this rank's rates, so that `check_rates` can still see the difference.
            for settings, earlier in zip(optimizer.param_groups, own, strict=True):
                if "lr" in earlier:
                    settings["lr"] = earlier["lr"]
            stepper.before_next_step = partial(check_rates, stepper)
        with naming("join, copying a scheduler"):
            catch_up(stepper, positions, objects)
        if is_behind and not all(
            isinstance(it, nn.Module | Optimizer | GradScaler) for it in objects
        ):
            # One of them may be a scheduler of another library, or of the program's own.
            group.from_furthest(positions, partial(copy_hyperparameters, optimizer, group))
