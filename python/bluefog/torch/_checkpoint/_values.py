"""Python values as JSON. Only the types listed here are ever built, so a file can run no code.

None, booleans, strings, lists and most numbers are themselves. Any other value is an object whose
"type" says how to read its "value".
"""

import inspect
import io
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bluefog.torch._checkpoint._collective import CheckpointError
from bluefog.torch._checkpoint._tensors import (
    Fetch,
    Store,
    decode_tensor,
    dtype_named,
    encode_tensor,
    from_bytes,
    objection_to,
)
from bluefog.torch._checkpoint._tensors import Node as Node
from bluefog.torch._tensors.private_api import METADATA

#: Far below Python's limit of recursion, so that what is saved can be loaded.
MAX_DEPTH = 64

#: The types that are written as text, and the functions there and back.
_TEXTS: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    float: (repr, float),
    complex: (repr, complex),
    Fraction: (str, Fraction),
    Decimal: (str, Decimal),
    torch.dtype: (str, dtype_named),
}
_BYTES = (bytes, bytearray)
_COLLECTIONS = (tuple, set, frozenset, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter)
_TYPES: dict[str, Any] = {t.__name__: t for t in (*_TEXTS, *_BYTES, *_COLLECTIONS, *_MAPPINGS)}


class Wrapped(NamedTuple):
    """A model's tensor that keeps its values in inner tensors. Its class is never built from the
    file: loading fills the one that the model has."""

    #: The class, dtype and shape, in words.
    form: str
    numbers: dict[str, int | float]
    parts: dict[str, Tensor]


def is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, partial)


def _is_plain(value: Any) -> bool:
    if type(value) is int:
        return abs(value) <= 2**53
    return math.isfinite(value) if type(value) is float else type(value) in (type(None), bool, str)


def _refusal(path: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"cannot save {path}, of type {kind}; a checkpoint holds numbers, strings, bytes, None, "
        "tensors and numpy arrays, and lists, tuples, sets and dicts of them"
    )


class Encoder:
    """Encodes values of the exact types listed above, since a subclass would load as its base.

    Without `is_exact` it takes tensor subclasses too, for state that is loaded into such a tensor.
    """

    def __init__(self, store: Store, is_exact: bool) -> None:
        self._store, self._is_exact = store, is_exact

    def encode(self, value: Any, path: str, depth: int = 0) -> Node:
        """`path` names the value in errors and in the file."""
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"cannot save {path[:60]}...: it holds itself, or is over {MAX_DEPTH} levels deep"
            )
        kind = type(value)
        if _is_plain(value):
            return value
        if kind is list or kind in _COLLECTIONS:
            items = [self.encode(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
            return items if kind is list else {"type": kind.__name__, "value": items}
        if kind in _MAPPINGS:
            return self._mapping(value, path, depth + 1)
        if kind is Wrapped:
            return {"type": "Wrapped", "value": self.encode(list(value), path, depth + 1)}
        if kind in _TEXTS:
            return {"type": kind.__name__, "value": _TEXTS[kind][0](value)}
        if kind in _BYTES:
            return {"type": kind.__name__, "value": self._blob(value, path)}
        if isinstance(value, Tensor):
            if objection := objection_to(value, self._is_exact):
                raise _refusal(path, objection)
            return {"type": "Tensor", "value": encode_tensor(value, path, self._store)}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        raise _refusal(path, kind.__qualname__)

    def _mapping(self, mapping: dict[Any, Any], path: str, depth: int) -> Node:
        # A scheduler's state is its attributes. Loading it leaves the scheduler its own functions.
        is_scheduler = "last_epoch" in mapping and depth > 1
        pairs = [
            [self.encode(key, f"a key of {path}", depth), self.encode(v, f"{path}[{key!r}]", depth)]
            for key, v in mapping.items()
            if not (is_scheduler and is_function(v))
        ]
        node = {"type": type(mapping).__name__, "value": pairs}
        # A module's state_dict() notes here the versions by which its layers load.
        if hasattr(mapping, METADATA):
            node["metadata"] = self.encode(getattr(mapping, METADATA), f"{path}.{METADATA}", depth)
        return node

    def _blob(self, data: bytes | bytearray, path: str) -> Node:
        return encode_tensor(from_bytes(data), path, self._store)

    def _array(self, value: Any, path: str) -> Node:
        if value.dtype.hasobject:
            raise _refusal(path, f"numpy array of {value.dtype}")
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        kind = "ndarray" if isinstance(value, np.ndarray) else "generic"
        return {"type": kind, "value": self._blob(file.getvalue(), path)}


class Decoder:
    """Undoes `Encoder`. Tensors that were on a GPU go to `gpu`, or else to the CPU."""

    def __init__(self, fetch: Fetch, gpu: torch.device | None) -> None:
        self._fetch, self._gpu = fetch, gpu

    def decode(self, node: Node) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        name, value = node["type"], node["value"]
        if name == "Tensor":
            return decode_tensor(value, self._fetch, self._gpu)
        if name == "Wrapped":
            return Wrapped(*self.decode(value))
        if name in ("ndarray", "generic"):
            array = np.lib.format.read_array(io.BytesIO(self._blob(value)), allow_pickle=False)
            return array if name == "ndarray" else array[()]
        if (kind := _TYPES.get(name)) is None:
            raise ValueError(f"there is no type {name!r}")
        if kind in _TEXTS:
            return _TEXTS[kind][1](value)
        if kind in _BYTES:
            return kind(self._blob(value))
        if kind in _COLLECTIONS:
            return kind(self.decode(value))
        mapping = kind(dict(self.decode(value)))
        if "metadata" in node:
            setattr(mapping, METADATA, self.decode(node["metadata"]))
        return mapping

    def _blob(self, node: Node) -> bytes:
        return decode_tensor(node, self._fetch, None).numpy().tobytes()


def child(node: Node, key: str | int) -> Node:
    """An item of an encoded sequence or mapping, without decoding the others."""
    if isinstance(node, dict) and node["type"] == "tuple":
        node = node["value"]
    if isinstance(node, list) and isinstance(key, int) and key < len(node):
        return node[key]
    if isinstance(node, dict) and _TYPES.get(node["type"]) in _MAPPINGS:
        for found, item in node["value"]:
            if found == key:
                return item
    raise KeyError(key)
