"""Encodes drift correction's trackers in four bits a number. `xp` is the module numpy or torch.

A block of 64 numbers shares a scale, its largest magnitude. A number is sent as the nearest of the
levels 0, 1, 4, 9, ... 49, in 49ths of the scale, with its sign. Evenly spaced levels would round to
zero whatever is 14 times smaller than the scale; these do so only from 196 times on.

A message has a row of bytes for each block: two numbers a byte, and the scale as a bfloat16.
"""

from collections.abc import Iterator, Sequence
from typing import Any

BLOCK = 64
_TOP = 7
_PACKED = BLOCK // 2


def _parts(*arrays: Any) -> Iterator[list[Any]]:
    """Split the arrays by rows, so that temporaries fit a CPU's cache, or stay small on a GPU.
    The first array may be shorter than the others."""
    rows = 1 << 18 if getattr(arrays[0], "is_cuda", False) else 1 << 11
    for start in range(0, len(arrays[0]), rows):
        yield [array[start : min(start + rows, len(arrays[0]))] for array in arrays]


def _last_two_bytes(xp: Any, rows: Any) -> Any:
    """A view of each row's last two bytes. For a float32, they are its value as a bfloat16."""
    return rows.view(xp.int16)[:, -1:]


def encode(xp: Any, blocks: Any, part: slice) -> Any:
    """The message of some rows of an array with `BLOCK` columns. `part` may end beyond the array.
    All NaNs and infinities in the array are first set to zero."""
    for (values,) in _parts(blocks):
        values[...] = xp.nan_to_num(values, nan=0, posinf=0, neginf=0)
    message = xp.zeros_like(blocks[: part.stop - part.start, : _PACKED + 2], dtype=xp.uint8)
    for values, rows in _parts(blocks[part], message):
        levels = xp.abs(values)
        largest = xp.amax(levels, axis=1, keepdims=True)
        scales = xp.clip(largest, 1e-36, None)
        _last_two_bytes(xp, rows)[...] = _last_two_bytes(xp, xp.asarray(scales, dtype=xp.float32))
        levels *= _TOP**2 / scales
        xp.copysign(xp.round(xp.sqrt(levels, out=levels), out=levels), values, out=levels)
        levels += _TOP
        rows[:, :_PACKED] = levels[:, :_PACKED] + 16 * levels[:, _PACKED:]
    return message


def _decoded(xp: Any, rows: Any, like: Any) -> Any:
    values, scales = xp.empty_like(like), xp.zeros_like(like[:, :1], dtype=xp.float32)
    values[:, :_PACKED], values[:, _PACKED:] = rows[:, :_PACKED] & 15, rows[:, :_PACKED] >> 4
    _last_two_bytes(xp, scales)[...] = _last_two_bytes(xp, rows)
    values -= _TOP
    values *= xp.abs(values)
    values *= scales / _TOP**2
    return values


def weigh_differences(xp: Any, own: Any, others: Sequence[tuple[Any, float]], out: Any) -> None:
    """Overwrite `out` with the sum of weight * (message - own), with the messages decoded.

    Two ranks that swap messages under one weight thus get exact opposites.
    """
    for total, base, *parts in _parts(out, own, *(message for message, _ in others)):
        total[...], base = 0, _decoded(xp, base, total)
        for rows, (_, weight) in zip(parts, others, strict=True):
            difference = _decoded(xp, rows, total)
            difference -= base
            difference *= weight
            total += difference
