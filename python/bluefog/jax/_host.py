"""Runs a function of numpy arrays on JAX's: at once, or each time that a compiled program runs."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from bluefog import _threads
from bluefog._group import Group
from bluefog._process.exit import signs_of_a_peer
from bluefog.jax import _internals

_WIDE = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))
#: Held during an unnamed call that the main thread has made or traced.
_unnamed = threading.Lock()


def is_tracing() -> bool:
    """Whether JAX is recording a program. Even a call on constants must then go into it."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


def wait_for_dispatched() -> None:
    """Wait for the calls in this thread's compiled programs, which may run in the background.

    If one has failed, this raises its error once, and later programs run again.
    """
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        _internals.forget_failed_calls()
        raise


@jax.custom_jvp
def _not_differentiable(values: Any) -> Any:
    return values


@_not_differentiable.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "a call of bluefog.jax cannot be differentiated; make it outside jax.grad, or on "
        "jax.lax.stop_gradient(x)"
    )


@jax.custom_batching.custom_vmap
def _not_batchable(values: Any) -> Any:
    return values


@_not_batchable.def_vmap
def _refuse_batch(*_: Any) -> NoReturn:
    raise TypeError(
        "a call of bluefog.jax cannot run under jax.vmap; make it outside, on the whole batch"
    )


def check_context(values: Any) -> bool:
    """Refuse a transformation under which a call would be wrong. Returns `is_tracing()`."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise RuntimeError(
            "a call of bluefog.jax cannot run under pmap or shard_map, where each device would "
            "make it; make it outside, or use jax.jit on sharded arrays"
        )
    if not (is_traced := is_tracing()):
        # Outside `jit`, only `grad` and `vmap` make tracers, and this raises for both.
        if tracers := [it for it in jax.tree.leaves(values) if isinstance(it, jax.core.Tracer)]:
            _not_batchable(_not_differentiable(tracers))
    elif jax.process_count() > 1:
        raise RuntimeError(
            "a compiled call of bluefog.jax cannot run beside jax.distributed, where only one "
            "process of a computation would make it; make the call outside jax.jit"
        )
    return is_traced


def on_host(function: Callable[..., Any], arguments: Sequence[Any], likes: Any) -> Any:
    """`function(*arguments)`, with numpy arrays in place of JAX's.

    Args:
        function: Makes blocking bluefog calls. It must neither keep nor write to its arguments.
        arguments: Pytrees of arrays.
        likes: A pytree of arrays with the dtypes, shapes and placements of the result. Outside a
            trace the shapes may differ.
    """
    if not check_context(arguments):
        wait_for_dispatched()
        return jax.tree.map(_placed, function(*jax.tree.map(np.asarray, arguments)), likes)
    arguments = _not_batchable(_not_differentiable(arguments))
    dtypes = jax.tree.map(lambda it: it.dtype, arguments)

    @_internals.OnNumpy
    def run(given: Any) -> Any:
        arrays = jax.tree.map(_from_words, jax.tree.map(np.asarray, given), dtypes)
        return jax.tree.map(lambda it: _as_words(np.asarray(it)), function(*arrays))

    shapes = jax.tree.map(_shape_as_words, likes)
    results = io_callback(run, shapes, jax.tree.map(_as_words, arguments), ordered=True)
    return jax.tree.map(
        lambda it, like: _resharded(_from_words(it, like.dtype), like), results, likes
    )


def _as_words(array: Any) -> Any:
    """`jax.enable_x64` holds for one thread. A callback on another would get and give 32 bits."""
    return array[..., None].view(np.uint32) if array.dtype in _WIDE else array


def _shape_as_words(like: Any) -> jax.ShapeDtypeStruct:
    if like.dtype in _WIDE:
        return jax.ShapeDtypeStruct((*like.shape, like.dtype.itemsize // 4), np.uint32)
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def _from_words(array: Any, dtype: Any) -> Any:
    return array.view(dtype)[..., 0] if dtype in _WIDE else array


def _placed(result: Any, like: Any) -> Any:
    if not (isinstance(like, jax.Array) and like.committed):
        return jnp.asarray(result)
    sharding = like.sharding
    if isinstance(sharding, jax.NamedSharding) and result.shape != like.shape:
        sharding = sharding.update(spec=jax.sharding.PartitionSpec())
    return jax.device_put(result, sharding)


def _resharded(result: Any, like: Any) -> Any:
    """On a mesh with explicit axes, an array's sharding is part of its type."""
    if isinstance(like, jax.Array) and (sharding := jax.typeof(like).sharding).mesh.explicit_axes:
        return jax.sharding.reshard(result, sharding)
    return result


class Caller:
    """Stands for the thread that makes or traces a call, on whichever thread JAX runs that.

    A compiled call may run while its thread goes on to call `bluefog.numpy`. The two could come in
    either order, so they must never match.
    """

    def __init__(self, name: str | None) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._is_named = name is not None
        self._label = None if is_main or self._is_named else _threads.label() ^ 1 << 31
        #: The name for the engine. It compares no labels in a process that has only one thread.
        self.name = "jax" if is_main and name is None else name

    @contextmanager
    def calling(self, group: Group) -> Iterator[None]:
        if self._is_named:
            yield
        elif self._label is not None:
            with _threads.acting_for(self._label):
                yield
        else:
            with group.preparing(self.name):
                if not _unnamed.acquire(blocking=False):
                    raise ValueError("two threads make unnamed calls at once; pass name= in each")
            try:
                yield
            finally:
                _unnamed.release()


def _quotes_a_peers_failure(error: BaseException) -> bool:
    """JAX keeps only the text of an exception that was raised inside a compiled program."""
    pattern = r"\b(PeerLostError|StallError): "
    return isinstance(error, jax.errors.JaxRuntimeError) and bool(re.search(pattern, str(error)))


signs_of_a_peer.append(_quotes_a_peers_failure)
