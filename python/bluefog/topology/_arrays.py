"""Matrices and values from numpy, torch or nested lists. Importing this module imports numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bluefog import _native


def as_floats(name: str, value: Any) -> NDArray[np.float64]:
    """A copy of `value`, whose entries must be real and finite."""
    try:
        array = np.asarray(_without_tensors(value))
    except ValueError as error:
        raise ValueError(f"the rows of {name} must be equally long: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be an array of real numbers, got a {type(value).__name__} "
            f"that numpy reads as {array.dtype}"
        )
    floats = np.array(array, dtype=np.float64, order="C")
    if not np.isfinite(floats).all():
        index = np.argwhere(~np.isfinite(floats))[0].tolist()
        raise ValueError(f"{name}{index} must be finite, got {floats[tuple(index)]}")
    return floats


def _without_tensors(value: Any) -> Any:
    """numpy cannot read a tensor that needs gradients, or one of bfloat16."""
    if isinstance(value, list | tuple):
        return [item if type(item) is float else _without_tensors(item) for item in value]
    if hasattr(value, "detach"):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return value


def from_matrices(value: Any) -> list[_native.Graph]:
    """The rounds of one matrix, or of a sequence of them."""
    # numpy would read a networkx graph as the list of its nodes.
    if hasattr(value, "adjacency"):
        raise TypeError(
            f"W must be a matrix, got a {type(value).__name__}; use Schedule.from_graph"
        )
    if _depth(value) == 3:
        return [_graph(f"W[{t}]", item) for t, item in enumerate(value)]
    return [_graph("W", value)]


def _depth(value: Any) -> int:
    """The number of dimensions, going by the first entry of each."""
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def _graph(name: str, value: Any) -> _native.Graph:
    matrix = as_floats(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be a square matrix, got shape {matrix.shape}")
    receivers, senders = np.nonzero(matrix)
    weights = matrix[receivers, senders].tolist()
    edges = zip(senders.tolist(), receivers.tolist(), weights, strict=True)
    return _native.Graph.from_edges(len(matrix), edges)
