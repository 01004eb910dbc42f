"""The differentiable operations, on numpy arrays.

Each operation is a linear map of all ranks' tensors, and returns its result and its transpose.
Applied to the upstream gradients, the transpose gives the gradient of the sum of all ranks' losses.
A transpose returns its own transpose too, so higher derivatives work in the same way.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bluefog._gossip.routing import Route, mean, total
from bluefog._group import Group
from bluefog._group.neighbourhood import Edges
from bluefog._native import Operation, Weights
from bluefog._tensors.numpy import Array
from bluefog.errors import PeerLostError
from bluefog.tensorflow._arrays import exchange

#: An operation with all its arguments bound, except the array and the `Call`. It can be pickled.
Map: TypeAlias = Callable[[Array, "Call"], "Mapped"]
Mapped: TypeAlias = tuple[Array, Map]

#: How many differentiable calls the program has made, by the group's key and the name.
_counts: Counter[tuple[object, str | None]] = Counter()


class Call(NamedTuple):
    """Identifies the forward call that a map or its transpose belongs to."""

    group: Group
    name: str | None
    #: Counts the calls under `name`. None if only some ranks may have made this call.
    number: int | None

    @classmethod
    def next(cls, group: Group, name: str | None) -> "Call":
        if group.per_edge or not isinstance(name, str | None):
            return cls(group, name, None)
        _counts[group.key, name] += 1
        return cls(group, name, _counts[group.key, name])

    def backward(self, arrays: list[Array], route: Route) -> list[Array]:
        """Exchanges gradients, and checks that the peers are differentiating the same call.

        TensorFlow chooses the order of gradients, so ranks compare how many calls ago the forward
        call was. Unlike `number`, that is also equal on ranks that have joined or had errors.
        """
        age = None if self.number is None else _counts[self.group.key, self.name] - self.number
        hint = "this is a gradient, and all ranks must take those of the same calls in one order"
        return exchange(self.group, arrays, route, hint, self.name, ("gradient", age))


def allreduce(array: Array, call: Call, average: bool) -> Mapped:
    result = call.group.allreduce(array, average, name=call.name)
    return result, partial(_reduce, average=bool(average))


def _reduce(array: Array, call: Call, average: bool) -> Mapped:
    [result] = call.backward([array], mean if average else total)
    return result, partial(_reduce, average=average)


def broadcast(array: Array, call: Call, root_rank: Any) -> Mapped:
    result = call.group.broadcast(array, root_rank, call.name)
    return result, partial(_reduce_to, root=int(root_rank))


def _reduce_to(array: Array, call: Call, root: int) -> Mapped:
    [result] = call.backward([array], total)
    own = result if call.group.rank == root else np.zeros_like(result)
    return own, partial(broadcast, root_rank=root)


def allgather(array: Array, call: Call) -> Mapped:
    return call.group.allgather(array, call.name), partial(_scatter_sum, shape=array.shape)


def _scatter_sum(array: Array, call: Call, shape: tuple[int, ...]) -> Mapped:
    group = call.group
    rows = np.zeros(group.size, np.int64)
    rows[group.rank] = shape[0] if shape else 1
    result, rows = call.backward([array, rows], total)
    if rows.sum() != len(result):
        raise PeerLostError(
            f"the gradient of allgather on rank {group.rank}: a rank that gave rows has joined "
            "or been lost since"
        )
    own = result[rows[: group.rank].sum() :][: rows[group.rank]]
    return own.reshape(shape), allgather


def neighbor_allreduce(
    array: Array, call: Call, self_weight: Any, src_weights: Any, dst_weights: Any
) -> Mapped:
    group = call.group
    in_neighbours = group.topology.in_neighbours
    result = group.neighbor_allreduce(
        array,
        self_weight=self_weight,
        src_weights=src_weights,
        dst_weights=dst_weights,
        name=call.name,
    )
    weights = group.topology.weights(self_weight, src_weights, dst_weights)
    own, sources, destinations = weights.own, dict(weights.sources), dict(weights.destinations)
    if dst_weights is None:
        # An in-neighbour does not know that it was left out, and so waits for a gradient.
        sources = dict.fromkeys(in_neighbours, 0.0) | sources
    # As the engine has done: the weight of an absent source goes to the own tensor.
    factor = fmean([f for rank, f in destinations.items() if rank != group.rank] or [1])
    for rank in (*group.job.draining(), *group.view.lost):
        own += sources.pop(rank, 0) * factor
        destinations.pop(rank, None)
    per_edge = group.per_edge and dst_weights is not None
    edges = list(destinations.items()), list(sources.items())
    return result, partial(_mix, own=own, edges=edges, per_edge=per_edge)


def _mix(
    array: Array, call: Call, own: float, edges: tuple[Edges, Edges], per_edge: bool
) -> Mapped:
    weights = Weights(own, *edges, [])
    [result] = call.backward(
        [array], lambda views: Operation.neighbor_allreduce(views, weights, per_edge)
    )
    return result, partial(_mix, own=own, edges=edges[::-1], per_edge=per_edge)
