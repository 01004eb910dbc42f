"""The state from which a job starts when other ranks than its own wrote the checkpoint."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bluefog.torch._checkpoint._part import Part
from bluefog.torch._checkpoint._random import new_seeds
from bluefog.torch._checkpoint._team import CheckpointError, Team
from bluefog.torch._checkpoint._training import Address, State, Training, addressed, form, spelled
from bluefog.torch.utility import drop_algorithm_state

#: About how much a rank averages in one round. Summing and sending it takes several times that.
SHARE_BYTES = 16 << 20


class _FloatMean:
    """A weighted mean in double precision."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._weight = like, 0.0
        precise = torch.complex128 if like.is_complex() else torch.float64
        self._sum = torch.zeros(like.shape, dtype=precise, device="cpu")

    def add(self, tensor: Tensor, weight: float) -> None:
        if weight > 0:
            self._sum.add_(tensor.to("cpu", self._sum.dtype), alpha=weight)
            self._weight += weight

    def result(self) -> Tensor:
        return (self._sum / self._weight).to(self._like.dtype) if self._weight else self._like


class _IntegerMean:
    """A mean that rounds down. Dividing first keeps the sums in range."""

    def __init__(self, like: Tensor, count: int) -> None:
        self._dtype, self._count = like.dtype, count
        wide = np.uint64 if like.dtype == torch.uint64 else np.int64
        self._sums = np.zeros((2, *like.shape), wide)

    def add(self, tensor: Tensor, weight: float) -> None:
        wide = self._sums.dtype
        self._sums += np.divmod(tensor.numpy().astype(wide), wide.type(self._count))

    def result(self) -> Tensor:
        quotients, remainders = self._sums[:1], self._sums[1:]
        return torch.from_numpy(quotients + remainders // self._count)[0].to(self._dtype)


def _has_mean(address: Address, value: Any) -> bool:
    is_extra = str(address[-1]).endswith("_extra_state")
    return isinstance(value, Tensor) and not (is_extra or value.is_sparse or value.is_meta)


def _means(parts: Sequence[Part], likes: dict[Address, Tensor]) -> dict[Address, Tensor]:
    """Holds the sums, and one tensor of one part at a time."""
    means: dict[Address, _FloatMean | _IntegerMean] = {}
    for address, like in likes.items():
        is_float = like.is_floating_point() or like.is_complex()
        means[address] = _FloatMean(like) if is_float else _IntegerMean(like, len(parts))
    for part in parts:
        with part.opened() as reader:
            weights = reader.read("weights")
            for address, mean in means.items():
                tensor = reader.read(*address)
                if form(tensor) != form(likes[address]):
                    raise CheckpointError(
                        f"the models have no mean: {spelled(address)} is {form(tensor)} in "
                        f"{part.path}, but {form(likes[address])} in {parts[0].path}"
                    )
                mean.add(tensor, weights.get(address, 1.0))
    return {address: mean.result() for address, mean in means.items()}


def _share(team: Team, awaited: dict[Address, Tensor]) -> dict[Address, Tensor]:
    """The tensors that this rank averages in the next round."""
    share, size = {}, 0
    for address in list(awaited)[team.ranks.index(team.rank) :: len(team.ranks)]:
        if size >= SHARE_BYTES:
            break
        share[address], size = awaited[address], size + awaited[address].nbytes
    return share


def resized_state(team: Team, training: Training, parts: Sequence[Part]) -> State:
    """Collective. The first part's state, with the mean of the models and new random seeds."""
    state = team.each(partial(training.read, parts[0]))
    awaited = {a: value for a, value in addressed(state).items() if _has_mean(a, value)}
    # The share of a rank that vanishes is still awaited in the next round.
    while awaited:
        for means in team.gather(partial(_means, parts, _share(team, awaited))).values():
            for address, mean in means.items():
                awaited.pop(address).copy_(mean)
    for record in state["optimizers"]:
        drop_algorithm_state(record["state"])
    return state | {"gradients": {}, "random": new_seeds(parts[0].seal.crc32, team.rank)}
