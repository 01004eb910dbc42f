"""The mean of a model's tensors over the ranks.

Unlike `allreduce`, it never overflows, and an element that is equal on all ranks keeps its bits.
"""

from typing import Any

import numpy as np

from bluefog._group import Group
from bluefog._tensors.adapter import adapter_for

#: How many elements are widened to 64 bits at a time.
CHUNK = 1 << 20
#: Scales float64 values so that no sum of them overflows. A power of two does not round.
_SHRINK = 2.0**-32


def _weighted(group: Group, wide: Any, weight: float) -> Any:
    """The weighted mean. The weight is sent with the values, so both sums cover the same ranks."""
    adapter = adapter_for(wide)
    terms = adapter.flattened([wide, adapter.library.ones_like(wide[:1])])
    # As real numbers, since a complex product with an infinity is NaN.
    reals = terms.view(adapter.library.float64)
    reals *= weight
    group.allreduce_(reals, average=False)
    reals /= float(terms[-1].real)
    return terms[:-1]


def _float64_mean(group: Group, wide: Any, weight: float) -> Any:
    """With no wider type to add in, a second round removes the rounding error of the first."""
    library = adapter_for(wide).library
    reals = wide.view(library.float64)
    shrunk = _weighted(group, reals * _SHRINK, weight)
    rough = shrunk / _SHRINK
    # Rounding can lift the mean of the largest floats beyond them.
    rough = library.where(library.isfinite(shrunk) & library.isinf(rough), reals, rough)
    error = _weighted(group, reals - rough, weight)
    return library.where(library.isfinite(error), rough + error, rough).view(wide.dtype)


def float_mean(group: Group, flat: Any, weight: float = 1.0) -> Any:
    """Collective. The weighted mean of a flat tensor of floats, in double precision."""
    wide = adapter_for(flat).widened(flat)
    with np.errstate(all="ignore"):
        return (_weighted if wide.itemsize > flat.itemsize else _float64_mean)(group, wide, weight)


def _integer_mean(group: Group, flat: Any) -> Any:
    wide, size = adapter_for(flat).widened(flat), group.size
    values = np.asarray(wide)
    # Dividing first keeps the sums in range.
    parts = np.stack([*np.divmod(values, size), np.ones_like(values)])
    quotient, remainder, count = group.allreduce(parts, average=False)
    whole, rest = np.divmod(quotient, count)
    # `count` is less than `size` if ranks have joined or died.
    with np.errstate(over="ignore"):
        scale = values.dtype.type(size)
        np.add(whole * scale, (rest * scale + remainder) // count, out=values)
    return wide


def overwrite_with_mean(group: Group, flat: Any, weight: float) -> None:
    """Collective. Integers are rounded down, and take no weight."""
    adapter = adapter_for(flat)
    library = adapter.library
    for start in range(0, len(flat), CHUNK):
        own = flat[start : start + CHUNK]
        if adapter.is_float(own):
            mean = adapter.commit(library.empty_like(own), float_mean(group, own, weight))
            # This keeps the sign of a zero and the bits of a NaN.
            adapter.commit(own, library.where((mean == own) | library.isnan(own), own, mean))
        else:
            adapter.commit(own, _integer_mean(group, own))
