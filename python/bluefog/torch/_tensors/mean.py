"""A running mean, plain or trimmed, of tensors that come one by one. Equal values stay exact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bluefog._gossip.gossip import Gossip
from bluefog._gossip.mean import CHUNK
from bluefog._group import Group

#: Flipping this bit maps uint64, which torch cannot add, to int64 in the same order.
_SIGN = -(2**63)


class Mean:
    """Add `count` tensors of the dtype and shape of `like`, which is one of them.

    Args:
        weight: The sum of their weights. Integers are not weighted, and round down.
        attackers: For each element, so many of the largest and of the smallest values are left
            out, but never all. This *trimmed mean* lies between values of good ranks, as long as
            no more ranks are bad. It takes no weights.
    """

    def __init__(self, like: Tensor, count: int, weight: float, attackers: int = 0) -> None:
        self._like = like
        self._trim = min(attackers, (count - 1) // 2)
        self._count = count - 2 * self._trim
        self._weight = 0 if self._trim else weight
        #: The smallest and the largest values so far.
        self._extremes: list[Tensor] = []
        self._first = self._widened(like)
        self._is_equal = torch.ones_like(self._first, dtype=torch.bool)
        # Dividing first keeps the sums in range. Integers also need the sum of their remainders.
        self._sum, self._remainders = torch.zeros_like(self._first), torch.zeros_like(self._first)

    def _widened(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_real(tensor.to(torch.complex128))
        if tensor.dtype == torch.uint64:
            return tensor.view(torch.int64) ^ _SIGN
        return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)

    def _narrowed(self, wide: Tensor) -> Tensor:
        if self._like.dtype == torch.uint64:
            return (wide ^ _SIGN).view(torch.uint64)
        is_complex = self._like.is_complex()
        return (torch.view_as_complex(wide.contiguous()) if is_complex else wide).to(self._like)

    def add(self, tensor: Tensor, weight: float = 1.0) -> None:
        wide = self._widened(tensor)
        self._is_equal &= (wide == self._first) | (wide.isnan() & self._first.isnan())
        if self._trim:
            # A NaN sorts as the largest.
            self._extremes = list(torch.stack([*self._extremes, wide]).sort(0).values)
            if len(self._extremes) <= 2 * self._trim:
                return
            wide = self._extremes.pop(self._trim)
        if not wide.is_floating_point():
            self._sum += wide // self._count
            self._remainders += wide % self._count
        elif share := (weight / self._weight if self._weight else 1 / self._count):
            self._sum.add_(wide, alpha=share)

    def result(self) -> Tensor:
        if not self._sum.is_floating_point():
            return self._narrowed(self._sum + self._remainders // self._count)
        is_equal = self._is_equal.all(-1) if self._like.is_complex() else self._is_equal
        return torch.where(is_equal, self._like, self._narrowed(self._sum))


def trimmed_average_(group: Group, tensors: Sequence[Tensor], attackers: int) -> None:
    """Collective. Overwrite plain tensors with their trimmed mean. Each rank receives them all."""

    def overwrite(flat: Tensor) -> None:
        for own in flat.split(max(CHUNK // group.size, 1)):
            rows = group.allgather(own[None])
            mean = Mean(rows[0], len(rows), len(rows), attackers)
            for row in rows:
                mean.add(row)
            own.copy_(mean.result())

    Gossip(group, lambda: tensors).overwrite(overwrite)
