"""Picks out the floats of a pytree of parameters, and their places in pytrees shaped like it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_float(leaf: Any) -> bool:
    """Only such leaves are trained and mixed."""
    is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex)
    return is_number and jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def floats_of(tree: Any, params: Any, what: str) -> list[Any]:
    """The leaves of `tree` at the places of the floats in `params`."""
    pairs: list[tuple[Any, Any]] = []
    try:
        jax.tree.map(lambda *pair: pairs.append(pair), params, tree)
    except ValueError as error:
        raise ValueError(f"bf.gossip needs {what} shaped like the parameters: {error}") from None
    found = [it for leaf, it in pairs if is_float(leaf)]
    if any(it is None for it in found):
        raise ValueError(f"bf.gossip needs {what} for all parameters; pass only the trained ones")
    return found


def with_floats(tree: Any, params: Any, floats: Sequence[Any]) -> Any:
    """The inverse of `floats_of`."""
    new = iter(floats)
    return jax.tree.map(lambda leaf, it: next(new) if is_float(leaf) else it, params, tree)
