"""Bluefog's collectives that tell each rank the other ends of a dynamic graph's edges."""

from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

from bluefog._arguments import as_ranks
from bluefog._default_group import default_group
from bluefog.errors import MismatchError

__all__ = ["InferDestinationFromSourceRanks", "InferSourceFromDestinationRanks"]

Inferred = list[int] | tuple[list[int], NDArray[np.float64]]


def _infer(ranks: Iterable[SupportsIndex], are_destinations: bool, with_matrix: bool) -> Inferred:
    group = default_group()
    if are_destinations:
        operation, argument = "InferSourceFromDestinationRanks", "dst_ranks"
    else:
        operation, argument = "InferDestinationFromSourceRanks", "src_ranks"
    with group.preparing():
        listed = as_ranks(ranks, group.size, argument)
        if len(set(listed)) != len(listed):
            raise ValueError(f"in {argument}, a rank is listed twice: {listed}")
    calls = group.gather_by_rank((operation, listed))
    first = min(calls)
    for rank, (called, _) in calls.items():
        if called != calls[first][0]:
            raise MismatchError(
                f"{operation} on rank {group.rank}: "
                f"rank {first} called {calls[first][0]}, but rank {rank} called {called}"
            )
    inferred = [rank for rank, (_, named) in calls.items() if group.rank in named]
    if not with_matrix:
        return inferred
    matrix = np.eye(group.size)
    for rank, (_, named) in calls.items():
        matrix[(rank, named) if are_destinations else (named, rank)] = 1
    return inferred, matrix / matrix.sum(axis=0)


def InferSourceFromDestinationRanks(
    dst_ranks: Iterable[SupportsIndex], construct_adjacency_matrix: bool = False
) -> Inferred:
    """The ranks that list this one among their `dst_ranks`, ascending. All ranks call it.

    With `construct_adjacency_matrix`, also a matrix W whose columns sum to 1, and in which
    `W[i, j]` is nonzero where i sends to j or i = j.
    """
    return _infer(dst_ranks, True, construct_adjacency_matrix)


def InferDestinationFromSourceRanks(
    src_ranks: Iterable[SupportsIndex], construct_adjacency_matrix: bool = False
) -> Inferred:
    """The ranks that list this one in `src_ranks`; see `InferSourceFromDestinationRanks`."""
    return _infer(src_ranks, False, construct_adjacency_matrix)
