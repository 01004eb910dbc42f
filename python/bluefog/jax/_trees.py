"""Sends the leaves of a pytree together: one operation for each dtype, without packing them."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bluefog import _native
from bluefog._gossip.hints import hinting
from bluefog._tensors.adapter import adapters
from bluefog._tensors.numpy import NUMPY, Array, NumpyAdapter
from bluefog.errors import MismatchError

_HINT = "all ranks must pass pytrees with the same keys, dtypes and shapes"


def flattened(tree: Any) -> tuple[list[str], list[jax.Array], Any]:
    """The paths of a pytree's leaves, the leaves as arrays, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    paths = [jax.tree_util.keystr(path) for path, _ in pairs]
    return paths, [_as_array(it[1], path) for path, it in zip(paths, pairs, strict=True)], structure


def _as_array(leaf: Any, path: str) -> jax.Array:
    where = f" at {path}" * bool(path)
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError):
        raise TypeError(
            f"cannot send the {type(leaf).__name__}{where}, which is not an array of numbers; "
            "leave it out, as equinox.filter(tree, equinox.is_array) does, or use "
            "broadcast_object or allgather_object"
        ) from None
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError(f"cannot send the random key{where}; pass jax.random.key_data of it")
    return array


def check_averageable(paths: Sequence[str], leaves: Sequence[jax.Array]) -> None:
    """The engine would refuse an integer too, but could not say where in the pytree it is."""
    for path, leaf in zip(paths, leaves, strict=True):
        if path and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise ValueError(
                f"allreduce cannot average the {leaf.dtype} at {path}; leave it out, convert it to "
                "a float, or pass average=False for the sum"
            )


def digest(value: object) -> int:
    """64 bits of a hash of its `repr`."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], "little")


class _Leaves(NamedTuple):
    """Contiguous arrays of one dtype, which a `Group` takes as one tensor."""

    arrays: list[Array]
    #: A digest of the whole pytree's form, which the engine compares with the peers'.
    layout: int


class _LeavesAdapter(NumpyAdapter):
    """The part of an `Adapter` that operations need if their result is shaped like their input."""

    def dense(self, tensor: Any, writable: bool) -> Any:
        return tensor

    def view(self, dense: Any, pin: bool) -> _native.View:
        return self.bucket_view(dense.arrays, dense.layout)

    def empty_like(self, dense: Any, job: _native.Job) -> Any:
        return _Leaves([NUMPY.empty_like(array, job) for array in dense.arrays], dense.layout)


adapters[_Leaves] = _LeavesAdapter()


def map_together(
    operation: Callable[[Any], Any], paths: Sequence[str], arrays: Sequence[Array]
) -> list[Array]:
    """Each array's result under an operation that works element by element."""
    if paths == [""]:
        return [operation(arrays[0])]
    form = [(path, it.dtype, it.shape) for path, it in zip(paths, arrays, strict=True)]
    # Even a rank with nothing to send must answer peers that have something.
    dense = [NUMPY.dense(array, False) for array in arrays] or [NUMPY.placeholder()]
    results: dict[int, Array] = {}
    with hinting(_HINT):
        for dtype in dict.fromkeys(array.dtype for array in dense):
            places = [place for place, array in enumerate(dense) if array.dtype == dtype]
            leaves = _Leaves([dense[place] for place in places], digest((form, dtype)))
            results.update(zip(places, operation(leaves).arrays, strict=True))
    return [results[place] for place in range(len(arrays))]


def gather_each(
    gather: Callable[[Array], Array], paths: Sequence[str], arrays: Sequence[Array]
) -> list[Array]:
    """Each array's result under a gather. They travel one by one, since their rows may differ."""
    if paths != [""]:
        own = np.array([digest(paths)], np.uint64)
        with hinting(_HINT):
            if np.any(gather(own) != own):
                raise MismatchError(f"another rank gathers other leaves than {list(paths)}")
    return [gather(array) for array in arrays]
