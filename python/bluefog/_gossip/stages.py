"""Cuts a model into *stages*: runs of its tensors that are mixed one by one, beside the passes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bluefog._gossip.buckets import Buckets, Tensor
from bluefog._gossip.swap import Swap

#: A stage costs a fixed time, so none needs to have fewer bytes.
_LEAST = 64 << 10
#: The share of the model in its first stage, and the most in any.
_FIRST, _MOST = 1 / 64, 1 / 12


class Stage(NamedTuple):
    buckets: Buckets
    #: If it travels as a cast.
    swap: Swap | None


def cut(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The first stages are the smallest. Backward reaches them last and the next forward pass needs
    them first, so nothing hides their transfer."""
    total, before, size = sum(it.nbytes for it in tensors), 0, 0
    run: list[Tensor] = []
    for tensor in tensors:
        is_full = size >= max(min(before / 3, total * _MOST), total * _FIRST, _LEAST)
        # A bias stays with its weight, or their layer would wait for two stages.
        if is_full and tensor.nbytes * 16 > run[-1].nbytes:
            yield run
            before, size, run = before + size, 0, []
        run.append(tensor)
        size += tensor.nbytes
    if run:
        yield run
