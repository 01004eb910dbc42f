"""The operations on tensors and variables. They work eagerly and in `tf.function`."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, SupportsFloat, SupportsIndex

import keras
import numpy as np
import tensorflow as tf

from bluefog._api.operations import allreduce_parameters, broadcast_parameters
from bluefog._default_group import as_group
from bluefog._group import Group
from bluefog._group.neighbors import weighted_edges
from bluefog._group.neighbourhood import Side, WeightMap
from bluefog._tensors.numpy import Array
from bluefog.tensorflow import _linear
from bluefog.tensorflow._host import Tensor, captured_token, dense, on_host, unconverted
from bluefog.tensorflow._linear import Call, Map

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_variables",
    "broadcast",
    "broadcast_variables",
    "neighbor_allreduce",
]

#: The transpose of a call: a pickled `Map` and the call's number. A graph may run many times
#: before its gradient does, so each run hands this on as a tensor. It never leaves the process.
_TRANSPOSE = tf.TensorSpec([None], tf.uint8)


def _is_tensor(value: object) -> bool:
    return tf.is_tensor(value) or isinstance(value, keras.Variable)


def _split(arguments: dict[str, Any]) -> tuple[list[Tensor], Callable[..., dict[str, Any]]]:
    """Takes the tensors out of a call's arguments, since a graph knows their values only later.

    Returns the tensors, and a function that rebuilds the arguments from their values.
    """
    arguments = {
        key: list(value) if isinstance(value, Iterator | range) else value
        for key, value in arguments.items()
    }
    # Copy the structure, since the program may change its dicts after the trace.
    structure = tf.nest.map_structure(lambda _: None, arguments)
    leaves = tf.nest.flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if _is_tensor(leaf)]
    tensors = [tf.stop_gradient(dense(leaves[place])) for place in places]
    constants = [None if _is_tensor(leaf) else leaf for leaf in leaves]

    def fill(*arrays: Array) -> dict[str, Any]:
        values = dict(zip(places, (array.tolist() for array in arrays), strict=True))
        filled = [values.get(place, constant) for place, constant in enumerate(constants)]
        return dict(tf.nest.pack_sequence_as(structure, filled))

    return tensors, fill


def _differentiable(
    tensor: Tensor,
    choose: Callable[..., tuple[Map, Call]],
    extras: list[Tensor],
    shape: Any,
    name: str | None,
    group: Group,
    token: Tensor | None = None,
) -> Tensor:
    """Applies the map `choose(*values of extras)` to `tensor`, with its transpose as gradient."""

    def run(array: Array, *values: Array) -> list[Array]:
        apply, call = choose(*values)
        result, transpose = apply(array, call)
        return [result, np.frombuffer(pickle.dumps((transpose, call.number)), np.uint8)]

    outputs = [tf.TensorSpec(shape, tensor.dtype), _TRANSPOSE]
    result, pickled = on_host(group, run, [tf.stop_gradient(tensor), *extras], outputs, name, token)
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return result
    token = captured_token(token)

    def unpickle(value: Array) -> tuple[Map, Call]:
        transpose, number = pickle.loads(value.tobytes())
        return transpose, Call(as_group(group), name, number)

    def gradient(upstream: Any) -> Tensor:
        shape = tensor.shape
        return _differentiable(dense(upstream), unpickle, [pickled], shape, name, group, token)

    return tf.custom_gradient(unconverted(lambda _: (tf.identity(result), gradient)))(tensor)


def _call(
    apply: Callable[..., Any], value: Any, name: str | None, group: Group, **arguments: Any
) -> Tensor:
    try:
        tensor = dense(value)
        extras, fill = _split(arguments)
    except Exception as error:
        group.reject(str(error), name, weighted_edges(group, arguments))
        raise
    shape = tensor.shape
    if apply is _linear.allgather and shape.rank is not None:
        shape = [None, *shape[1:]]

    def choose(*values: Array) -> tuple[Map, Call]:
        return partial(apply, **fill(*values)), Call.next(as_group(group), name)

    return _differentiable(tensor, choose, extras, shape, name, group)


@unconverted
def allreduce(
    tensor: Any, average: bool = True, name: str | None = None, *, group: Group | None = None
) -> Tensor:
    """The mean of all ranks' tensors, or without `average` their sum. Integers can only be summed.

    Its gradient is the same call on the ranks' gradients. `IndexedSlices` are made dense.
    """
    return _call(_linear.allreduce, tensor, name, as_group(group), average=average)


@unconverted
def broadcast(
    tensor: Any, root_rank: SupportsIndex, name: str | None = None, *, group: Group | None = None
) -> Tensor:
    """The tensor of `root_rank`. All ranks give the same dtype and shape.

    Its gradient is the sum of the ranks' gradients at the root, and zero elsewhere.
    """
    return _call(_linear.broadcast, tensor, name, as_group(group), root_rank=root_rank)


@unconverted
def allgather(tensor: Any, name: str | None = None, *, group: Group | None = None) -> Tensor:
    """All ranks' tensors joined on dimension 0, in which they may differ. A scalar is one row.

    Its gradient is this rank's rows of the sum of the ranks' gradients.
    """
    return _call(_linear.allgather, tensor, name, as_group(group))


@unconverted
def neighbor_allreduce(
    tensor: Any,
    *,
    self_weight: SupportsFloat | None = None,
    src_weights: WeightMap | None = None,
    dst_weights: Side | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    group: Group | None = None,
) -> Tensor:
    """The weighted sum of this rank's tensor and its in-neighbours', as in `bluefog.numpy`.

    Its gradient travels back along the same edges. The weights may be tensors, which a graph reads
    each time that it runs; they get no gradient.
    """
    weights = {"self_weight": self_weight, "src_weights": src_weights, "dst_weights": dst_weights}
    return _call(_linear.neighbor_allreduce, tensor, name, as_group(group), **weights)


@unconverted
def broadcast_variables(
    variables: Iterable[Any], root_rank: SupportsIndex, *, group: Group | None = None
) -> None:
    """Overwrite every rank's variables, of TensorFlow or Keras, with those of `root_rank`.

    Raises:
        MismatchError: If the ranks' variables differ in number, dtype or shape. None is changed.
    """
    _overwrite(as_group(group), variables, broadcast_parameters, root_rank=root_rank)


@unconverted
def allreduce_variables(variables: Iterable[Any], *, group: Group | None = None) -> None:
    """Overwrite every rank's variables with their mean; see `broadcast_variables`.

    The mean of integers is rounded down.
    """
    _overwrite(as_group(group), variables, allreduce_parameters)


def _overwrite(
    group: Group, variables: Iterable[Any], change: Callable[..., None], **arguments: Any
) -> None:
    with group.preparing():
        if _is_tensor(variables) or not isinstance(variables, Iterable):
            raise TypeError(f"expected a list of variables, not a {type(variables).__name__}")
        variables = list(variables)
        for variable in variables:
            if not isinstance(variable, tf.Variable | keras.Variable):
                raise TypeError(f"expected variables, but one is a {type(variable).__name__}")
        values = list(map(dense, variables))
        extras, fill = _split(arguments)

    def run(*arrays: Array) -> list[Array]:
        copies = [array.copy() for array in arrays[: len(values)]]
        change(copies, group=group, **fill(*arrays[len(values) :]))
        return copies

    for variable, value in zip(
        variables, on_host(group, run, values + extras, values), strict=True
    ):
        variable.assign(value)
