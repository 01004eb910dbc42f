"""Picks out the parameters that are trained, and their places in pytrees shaped like them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NUMBERS = jax.Array | np.ndarray | np.generic | int | float | complex


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, _NUMBERS) and jnp.issubdtype(
        getattr(leaf, "dtype", type(leaf)), jnp.inexact
    )


class Trained:
    """The floats among the parameters that have a gradient. Only those are corrected and mixed.

    As in Optax, the gradients give the structure, and a None among them stands for any subtree.
    """

    def __init__(self, grads: Any, params: Any) -> None:
        pairs, structure = jax.tree.flatten_with_path(grads, lambda it: it is None)
        self._structure: Any = structure
        self._paths: dict[int, str] = {}
        leaves = self._leaves(params, "gradients shaped like the parameters")
        for place, ((keys, gradient), leaf) in enumerate(zip(pairs, leaves, strict=True)):
            path = jax.tree_util.keystr(keys)
            if is_float(gradient) and not isinstance(leaf, _NUMBERS):
                raise ValueError(
                    f"bf.gossip needs gradients shaped like the parameters, but grads{path} is an "
                    f"array and params{path} a {type(leaf).__name__}"
                )
            if gradient is not None and is_float(leaf):
                self._paths[place] = path
        self.paths = list(self._paths.values())

    def _leaves(self, tree: Any, need: str) -> list[Any]:
        try:
            return list(self._structure.flatten_up_to(tree))
        except ValueError as error:
            raise ValueError(f"bf.gossip needs {need}: {error}") from None

    def of(self, tree: Any, what: str) -> list[Any]:
        """The leaves of `tree` at their places. `what` names the tree in an error."""
        leaves = self._leaves(tree, f"{what} shaped like the gradients")
        for place, path in self._paths.items():
            if leaves[place] is None:
                raise ValueError(f"bf.gossip needs {what} for params{path}, which has a gradient")
        return [leaves[place] for place in self._paths]

    def replaced(self, tree: Any, values: Sequence[Any]) -> Any:
        """`tree`, with `values` at their places."""
        new = dict(zip(self._paths, values, strict=True))
        leaves = self._structure.flatten_up_to(tree)
        return self._structure.unflatten(new.get(*it) for it in enumerate(leaves))
