"""Simulates the gossip of all ranks in one process, to show how fast a schedule converges."""

from __future__ import annotations

from typing import TYPE_CHECKING, SupportsIndex

from bluefog.topology._schedule import Schedule

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


def simulate(schedule: Schedule, x: ArrayLike, rounds: SupportsIndex) -> NDArray[np.float64]:
    """The consensus curve of `x` under `schedule`, computed in float64 without a job.

    Args:
        schedule: Played from round 0.
        x: A number or a row for each rank. It is not changed.
        rounds: How many to play.

    Returns:
        `rounds + 1` distances, before the first round and after each. Each is the root mean square,
        over ranks, of the Euclidean distance from the initial mean.

    >>> from bluefog.topology import base_k
    >>> simulate(base_k(4), [0, 0, 0, 4], rounds=2).round(3).tolist()
    [1.732, 1.0, 0.0]
    """
    from bluefog.topology._arrays import as_floats

    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"schedule must be a Schedule, got {type(schedule).__name__}; "
            "Schedule.from_graph and Schedule.from_matrix make one"
        )
    values = as_floats("x", x)
    if values.ndim not in (1, 2):
        raise ValueError(f"x must be a vector or a 2-D array, got shape {values.shape}")
    return schedule.native.simulate(values if values.ndim == 2 else values[:, None], rounds)
