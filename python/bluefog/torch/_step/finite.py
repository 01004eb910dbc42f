"""Stops a NaN on the rank where it arises, before gossip carries it to all ranks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bluefog._gossip.buckets import Buckets
from bluefog._gossip.gossip import Gossip
from bluefog.torch._step.parameter_set import ParameterSet
from bluefog.torch._tensors.norms import fetch_later
from bluefog.torch._tensors.private_api import foreach_norm


def _summary(tensors: Sequence[Tensor]) -> Tensor:
    """A sum that is not finite if any element is not. It may also overflow: a false alarm."""
    sums = foreach_norm(list(tensors)) if tensors[0].is_cuda else tuple(map(Tensor.sum, tensors))
    device = tensors[0].device
    return torch.stack([it if it.device == device else it.to(device) for it in sums]).sum()


def not_finite(tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the tensors that hold a NaN or an infinity."""
    if not tensors or _summary(tensors).isfinite():
        return []
    return [place for place, tensor in enumerate(tensors) if not tensor.isfinite().all()]


class FiniteCheck:
    """Looks at the parameters after each inner step."""

    def __init__(self, parameter_set: ParameterSet, gossip: Gossip, may_be_late: bool) -> None:
        """With `may_be_late`, a GPU is not waited for, and its fault shows in the next step."""
        self._set, self._gossip, self._may_be_late = parameter_set, gossip, may_be_late
        parameters = self._parameters()
        #: The parameters that hold infinities by design, such as a mask.
        self.unbounded = {parameters[place] for place in not_finite(parameters)}
        #: Gives the `_summary` of the last step's parameters: of each stage, or with None of all.
        self._late: dict[str | None, Callable[[], Tensor]] = {}

    def _parameters(self) -> list[Tensor]:
        return [p for p in self._set.trainable() if not p.is_meta]

    def run(self, origin: tuple[int, Tensor] | None) -> None:
        """Raise `FloatingPointError` if a parameter is not finite. `origin` is the rank and the
        parameter whose gradient has spoilt the mean, if there is one."""
        if not self._gossip.is_surely_finite():
            self._look_at(self._parameters(), None, origin)

    def run_on(self, stage: Buckets) -> None:
        """The same for some of the parameters."""
        if not stage.are_surely_finite():
            self._look_at(stage.tensors, next(iter(stage)).name, None)

    def _look_at(
        self, parameters: list[Tensor], key: str | None, origin: tuple[int, Tensor] | None
    ) -> None:
        if self._may_be_late and parameters and parameters[0].is_cuda:
            late, self._late[key] = self._late.get(key), fetch_later(_summary(parameters))
            if not late or late().isfinite():
                return
        spoilt = [parameters[place] for place in not_finite(parameters)]
        if spoilt := [p for p in spoilt if p not in self.unbounded or p.isnan().any()]:
            raise FloatingPointError(self._message(spoilt, origin))

    def _message(self, spoilt: list[Tensor], origin: tuple[int, Tensor] | None) -> str:
        rank, name_of = self._gossip.group.rank, self._set.name_of
        if origin:
            what = f"the gradient of {name_of(origin[1])} is not finite on rank {origin[0]}"
        else:
            more = f" and {len(spoilt) - 1} more" * (len(spoilt) > 1)
            what = f"its own step has put a NaN or an infinity in {name_of(spoilt[0])}{more}"
        return (
            f"optimizer.step on rank {rank}: {what}; look at that rank's last batch and its loss, "
            "or lower the learning rate"
        )
