"""Every use of a private name of torch or Lightning by the integrations.

Checked against torch 2.16 and Lightning 2.6. tests/integrations has a test for the effect of each.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def ignored_by_ddp(model: nn.Module) -> set[int]:
    """The ids of the tensors that are each rank's own."""
    ignored = {id(it) for it in model.parameters() if getattr(it, "_ddp_ignored", False)}
    for module in model.modules():
        prefixes = tuple(f"{name}." for name in vars(module).get(_IGNORED, ()))
        named: list[tuple[str, Tensor]] = []
        if prefixes:
            named += [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
        ignored.update(id(it) for name, it in named if f"{name}.".startswith(prefixes))
    return ignored


def ignore_as_ddp_does(model: nn.Module, names: Iterable[str]) -> None:
    vars(model)[_IGNORED] = list(names)


class OrdinaryScaling:
    """Has `GradScaler` unscale an optimizer's gradients, and skip its step after an overflow.
    Lightning refuses to clip for an optimizer that does these itself, as `GossipOptimizer` does."""

    _step_supports_amp_scaling = False


def step_despite_overflow(optimizer: Optimizer) -> None:
    """Undo `OrdinaryScaling` for one optimizer."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def _nothing() -> None:
    pass


def _note_sigterm(connector: Any, *_: object) -> None:
    connector.received_sigterm = True


def stop_broadcasting_sigterm(trainer: Any) -> None:
    """Before every batch, Lightning broadcasts to all ranks whether rank 0 has had SIGTERM. Have
    each rank heed its own signal instead."""
    connector = trainer._signal_connector
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing
    connector._sigterm_notifier_fn = partial(_note_sigterm, connector)


class AcceptedByFabric:
    """Fabric reads this attribute of a strategy before it has set anything on it."""

    _precision = None


def control_backward_sync(strategy: Any, control: object) -> None:
    """Have `fabric.no_backward_sync` call `control.no_backward_sync(module, enabled)`."""
    strategy._backward_sync_control = control
