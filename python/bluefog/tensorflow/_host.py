"""Runs a call of the numpy API on TensorFlow's tensors: at once, or each time that a graph runs.

This is the only module that uses TensorFlow beyond its documentation, checked against 2.22:
`tf.__internal__.get_enclosing_xla_context`, and an attribute that we set on graphs being traced.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import tensorflow as tf

from bluefog import _threads
from bluefog._group import Group
from bluefog._process.exit import signs_of_a_peer
from bluefog._tensors.numpy import Array

Tensor: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

#: The name of our nodes in a graph. If a graph was traced without XLA and is then compiled, XLA's
#: error quotes this name, which is our only way to give advice there.
_NODE = "bluefog_call__if_XLA_rejects_it_pass_jit_compile_False"
#: How many calls this rank has made since it last joined.
calls = 0


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function and all that it calls."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def dense(value: Any) -> Tensor:
    """Converts a variable, an array or a sparse gradient to a dense tensor."""
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        remedy = "tf.sparse.to_dense" if isinstance(value, tf.SparseTensor) else "its to_tensor()"
        raise TypeError(f"cannot send a {type(value).__name__}; use {remedy} first")
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise TypeError(
            f"cannot send a tensor of dtype {tensor.dtype.name}; "
            "use broadcast_object or allgather_object"
        )
    return tensor


def on_host(
    group: Group,
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Any],
    name: str | None = None,
    token: Tensor | None = None,
) -> list[Tensor]:
    """Calls `function` on the inputs as numpy arrays, and returns its results as tensors.

    Args:
        group: That of the calls.
        function: Makes blocking bluefog calls. It must not write to its arguments.
        inputs: Dense tensors.
        outputs: For each result, a `TensorSpec` or a tensor that has its dtype and shape.
        name: The name of the first call in `function`. If tracing fails, the peers are told so
            under this name.
        token: In a gradient, the `captured_token` of the forward call.
    """

    def run(*values: Any) -> list[Array]:
        global calls
        calls += 1
        return list(function(*map(np.asarray, values)))

    if tf.executing_eagerly():
        return [tf.convert_to_tensor(result) for result in run(*inputs)]
    with group.preparing(name):
        _check_graph()
    if name is None:
        # Unnamed calls match by thread, but TensorFlow may run the graph on any of its threads.
        run = _threads.acting_for(_threads.label())(run)
    dtypes = [each.dtype for each in outputs]
    token = _token() if token is None else token
    results = _in_order(lambda: tf.numpy_function(run, inputs, dtypes, name=_NODE), token)
    for result, like in zip(results, outputs, strict=True):
        result.set_shape(like.shape)
    return results


def _check_graph() -> None:
    if not tf.inside_function():
        raise RuntimeError("bluefog works eagerly and in tf.function, but not in a v1 Graph")
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise RuntimeError(
            "XLA cannot compile a bluefog call; pass jit_compile=False to model.compile, whose "
            "default turns XLA on where there is a GPU, or to the tf.function around the call"
        )


@cache
def _token() -> Tensor:
    """The variable whose writes keep our calls in order; see `_in_order`.

    It is a bare handle, so tapes do not watch it and `tf.function` does not reject it as new.
    """
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name="bluefog_token")


def captured_token(inherited: Tensor | None) -> Tensor | None:
    """The token, as a tensor of the graph being traced.

    The gradient of a branch or a loop can use only tensors of its forward graph.
    """
    if tf.executing_eagerly():
        return None
    return tf.compat.v1.get_default_graph().capture(_token() if inherited is None else inherited)


def _in_order(add_operation: Callable[[], Any], token: Tensor) -> list[Tensor]:
    """Adds an operation that runs after all bluefog operations that were traced before it.

    Calls block and are matched in order, but TensorFlow runs whichever operation is ready. It does
    keep the writes of one variable in order, also across nested functions, branches and loops, and
    never prunes them. So we put each call between two writes of the same variable, the token.
    """
    graph = tf.compat.v1.get_default_graph()

    def write() -> Any:
        return tf.raw_ops.AssignVariableOp(resource=token, value=True)

    # TensorFlow does not order the writes in the backward graph of a tf.function, so we chain them.
    with tf.device("CPU:0"), tf.control_dependencies(getattr(graph, "bluefog_latest", [])):
        with tf.control_dependencies([write()]):
            added = add_operation()
        # TensorFlow gives the operation itself in place of an empty list of results.
        results = [] if isinstance(added, tf.Operation) else added
        with tf.control_dependencies(results or [added]):
            graph.bluefog_latest = [write()]
        with tf.control_dependencies(graph.bluefog_latest):
            return [tf.identity(result) for result in results]


def _quotes_a_peers_failure(error: BaseException) -> bool:
    """TensorFlow keeps only the text of an exception that was raised inside a graph."""
    pattern = r"\b(PeerLostError|StallError): "
    return isinstance(error, tf.errors.OpError) and bool(re.search(pattern, error.message))


signs_of_a_peer.append(_quotes_a_peers_failure)
