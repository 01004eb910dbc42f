"""The operations on arrays and pytrees. They work eagerly and under `jit`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsFloat, SupportsIndex, TypeVar, cast

import jax

from bluefog._default_group import as_group
from bluefog._group import Group
from bluefog._group.calls import EdgesOf
from bluefog._group.neighbors import listed_edges, pair_edges, weighted_edges
from bluefog._group.neighbourhood import Side, WeightMap
from bluefog._tensors.numpy import Array
from bluefog.errors import MismatchError
from bluefog.jax._host import Caller, check_context, on_host, wait_for_dispatched
from bluefog.jax._trees import check_averageable, flattened, gather_each, map_together

__all__ = [
    "allgather",
    "allreduce",
    "broadcast",
    "hierarchical_neighbor_allreduce",
    "neighbor_allgather",
    "neighbor_allreduce",
    "pair_gossip",
]

Tree = TypeVar("Tree")

#: For the methods whose calls may be counted on each edge, what finds those edges.
_EDGES: dict[object, EdgesOf] = {
    Group.neighbor_allreduce: weighted_edges,
    Group.neighbor_allgather: listed_edges,
    Group.pair_gossip: pair_edges,
}


def _split(arguments: dict[str, Any]) -> tuple[list[Any], Callable[[list[Array]], dict[str, Any]]]:
    """Takes the arrays out of a call's arguments, since a program knows their values only later.

    Returns the arrays, and a function that rebuilds the arguments from their values.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return list(value) if isinstance(value, Iterator | range) else value

    leaves, structure = jax.tree.flatten({key: plain(it) for key, it in arguments.items()})
    arrays = {place: it for place, it in enumerate(leaves) if isinstance(it, jax.Array)}
    places, constants = list(arrays), [None if isinstance(it, jax.Array) else it for it in leaves]

    def fill(values: list[Array]) -> dict[str, Any]:
        found = dict(zip(places, (value.tolist() for value in values), strict=True))
        return dict(jax.tree.unflatten(structure, [found.get(*it) for it in enumerate(constants)]))

    return list(arrays.values()), fill


def _call(
    method: Callable[..., Any],
    tree: Tree,
    name: str | None,
    group: Group | None,
    sources: int | None = None,
    /,
    **arguments: Any,
) -> Tree:
    """Apply a method of `Group` to a pytree. For a gather, `sources` counts the ranks that give."""
    caller = Caller(name)
    try:
        paths, leaves, structure = flattened(tree)
        if arguments.get("average") is True:
            check_averageable(paths, leaves)
        extras, fill = _split(arguments)
        is_traced = check_context((leaves, extras))
    except Exception as error:
        # The peers are waiting for this call, after any that are still to run.
        wait_for_dispatched()
        edges = _EDGES[method](as_group(group), arguments) if method in _EDGES else None
        as_group(group).reject(str(error), caller.name, edges)
        raise
    likes: list[Any] = leaves
    if sources is not None and is_traced:
        shapes = (it.shape or (1,) for it in leaves)
        likes = [
            jax.ShapeDtypeStruct((sources * rows, *rest), leaf.dtype)
            for (rows, *rest), leaf in zip(shapes, leaves, strict=True)
        ]
    # Only the shapes, since a compiled program must not keep this trace's arrays.
    expected = [it.shape for it in likes] if is_traced else None

    def run(arrays: list[Array], values: list[Array]) -> list[Array]:
        own, options = as_group(group), fill(values)
        with caller.calling(own):
            results = (map_together if sources is None else gather_each)(
                lambda tensor: method(own, tensor, name=caller.name, **options), paths, arrays
            )
        for result, shape in zip(results, expected or (), strict=False):
            if result.shape != shape:
                raise MismatchError(
                    f"{method.__name__} on rank {own.rank}: the result has {len(result)} rows, but "
                    f"was compiled for {shape[0]}; if ranks may give different numbers of rows, or "
                    "may have joined or been lost, call it outside jax.jit"
                )
        return results

    return cast(Tree, structure.unflatten(on_host(run, [leaves, extras], likes)))


def allreduce(
    tree: Tree, average: bool = True, name: str | None = None, *, group: Group | None = None
) -> Tree:
    """The mean of all ranks' pytrees, or without `average` their sum. Integers can only be summed.

    `allreduce(params)` is the mean model.
    """
    return _call(Group.allreduce, tree, name, group, average=average)


def broadcast(
    tree: Tree, root_rank: SupportsIndex, name: str | None = None, *, group: Group | None = None
) -> Tree:
    """The pytree of `root_rank`. All ranks give the same keys, dtypes and shapes."""
    return _call(Group.broadcast, tree, name, group, root_rank=root_rank)


def allgather(tree: Tree, name: str | None = None, *, group: Group | None = None) -> Tree:
    """For each leaf, all ranks' arrays joined on dimension 0. A scalar is one row.

    Under `jit`, all ranks must give the same number of rows.
    """
    return _call(Group.allgather, tree, name, group, as_group(group).size)


def neighbor_allreduce(
    tree: Tree,
    *,
    self_weight: SupportsFloat | None = None,
    src_weights: WeightMap | None = None,
    dst_weights: Side | None = None,
    name: str | None = None,
    group: Group | None = None,
) -> Tree:
    """The weighted sum of this rank's pytree and its in-neighbours', as in `bluefog.numpy`.

    The weights may be arrays, which a compiled program reads each time that it runs.
    """
    weights = {"self_weight": self_weight, "src_weights": src_weights, "dst_weights": dst_weights}
    return _call(Group.neighbor_allreduce, tree, name, group, **weights)


def hierarchical_neighbor_allreduce(
    tree: Tree,
    *,
    self_weight: SupportsFloat | None = None,
    src_machine_weights: WeightMap | None = None,
    dst_machine_weights: Side | None = None,
    name: str | None = None,
    group: Group | None = None,
) -> Tree:
    """The mean inside each machine, mixed between machines, as in `bluefog.numpy`."""
    sides = {"src_machine_weights": src_machine_weights, "dst_machine_weights": dst_machine_weights}
    method = Group.hierarchical_neighbor_allreduce
    return _call(method, tree, name, group, self_weight=self_weight, **sides)


def neighbor_allgather(
    tree: Tree,
    *,
    src_ranks: Iterable[SupportsIndex] | None = None,
    dst_ranks: Iterable[SupportsIndex] | None = None,
    name: str | None = None,
    group: Group | None = None,
) -> Tree:
    """For each leaf, the in-neighbours' arrays joined on dimension 0, as in `bluefog.numpy`.

    Under `jit`, each must give as many rows as this rank.
    """
    sources = None if src_ranks is None else list(src_ranks)
    count = len(as_group(group).topology.in_neighbours if sources is None else sources)
    method = Group.neighbor_allgather
    return _call(method, tree, name, group, count, src_ranks=sources, dst_ranks=dst_ranks)


def pair_gossip(
    tree: Tree,
    target_rank: SupportsIndex,
    self_weight: SupportsFloat | None = None,
    pair_weight: SupportsFloat | None = None,
    name: str | None = None,
    *,
    group: Group | None = None,
) -> Tree:
    """`self_weight * tree + pair_weight * the target's tree`; by default their mean.

    Only the two ranks call it, and their calls match in order.
    """
    weights = {"self_weight": self_weight, "pair_weight": pair_weight}
    return _call(Group.pair_gossip, tree, name, group, target_rank=target_rank, **weights)
