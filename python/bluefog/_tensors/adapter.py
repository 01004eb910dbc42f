"""`Adapter`, the interface to a tensor library such as numpy or torch, and its lookup by tensor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from bluefog import _native

T = TypeVar("T")
#: An input, and the view for the result or None to work in place.
Views: TypeAlias = tuple[_native.View, _native.View | None]
#: Takes an address and a length, and names the window that uses that memory, if any does.
WindowFinder: TypeAlias = Callable[[int, int], str | None]


class Contents(NamedTuple):
    """One of a model's tensors, as a collective on the whole model sees it."""

    #: A description of all that must be equal on every rank, such as the dtype and shape.
    form: str
    #: Plain tensors on its memory, for the collective to overwrite.
    parts: list[Any]


def form_of(tensor: Any) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


class Adapter(Protocol[T]):
    """A tensor library. Operations work on *dense* tensors: contiguous, plain values."""

    #: The fast path for contiguous floats, if the library has one.
    plain: _native.PlainTensors | None
    #: The module, for the functions that numpy and torch spell alike.
    library: Any

    def contents(self, tensor: T, to_average: bool) -> Contents:
        """Describe a tensor. With `to_average`, values that have no mean are only checksummed."""

    def flattened(self, dense: Sequence[T]) -> T:
        """The elements of tensors of one dtype, in a row. For a single tensor it is a view."""

    def dense(self, tensor: T, writable: bool) -> T:
        """`tensor` itself if it is dense, or else a dense copy. Refuses what cannot be sent."""

    def view(self, dense: T, pin: bool) -> _native.View:
        """The engine's view of a tensor. With `pin`, the program cannot move or free its memory."""

    def empty_like(self, dense: T, job: _native.Job) -> T:
        """A dense tensor for a result."""

    def adopt(self, memory: _native.Memory, like: T, job: _native.Job) -> T:
        """A result that the engine allocated, with the dtype and device of `like`."""

    def commit(self, tensor: T, dense: T) -> T:
        """Complete an in-place operation that has written `dense`, and return `tensor`."""

    def is_float(self, tensor: T) -> bool:
        """Whether its elements can be averaged."""

    def widened(self, tensor: T) -> T:
        """A copy in a type of 64 bits that holds all values. Integers go to the host."""

    def keep_in_place(self, tensors: Sequence[T], find_window: WindowFinder) -> None:
        """Have the library refuse to free this memory for as long as a window uses it."""

    # The rest is for `Gossip`, whose buckets take tensors in any order of dimensions.

    def check(self, tensor: T) -> None:
        """Refuse a tensor whose elements are not plain values in memory that we can reach."""

    def address(self, tensor: T) -> int:
        """The address of the tensor's first element."""

    def is_on_gpu(self, tensor: T) -> bool:
        """Whether the tensor is in a GPU's memory."""

    def memory_order(self, tensor: T) -> list[int] | None:
        """The dimensions from fastest to slowest, or None if the elements have gaps or overlap."""

    def fingerprint(self, tensors: Sequence[T]) -> object:
        """A value that changes when a tensor is replaced, moves or changes its form."""

    def placeholder(self) -> T:
        """A float32 tensor on the host, with no elements."""

    def buffer_like(self, tensor: T, job: _native.Job) -> T:
        """Uninitialized memory for a copy, with the same `memory_order` if that is not None."""

    def bytes_beside(self, tensor: T, length: int) -> T:
        """Uninitialized bytes on the tensor's device."""

    def bucket_view(self, tensors: Sequence[T], layout: int) -> _native.View:
        """Tensors of one dtype and device, without gaps, pinned, as one flat tensor."""

    def copy(self, targets: Sequence[T], sources: Sequence[T]) -> None:
        """Overwrite each target with its source."""

    def add(self, targets: Sequence[T], terms: Sequence[T], factor: float) -> None:
        """Add to each target its term, times the factor."""

    def zero_unless_finite(self, tensor: T) -> None:
        """Overwrite its NaNs and infinities with zero."""

    def mark_changed(self, tensors: Sequence[T]) -> None:
        """Tell the library that the engine has written to the tensors."""

    def converted(self, tensor: T, like: T, precise: bool) -> T:
        """On the device of `like`, in its dtype, or with `precise` in at least float32."""

    def restored(self, saved: T, like: T) -> T | None:
        """A dense copy on the device of `like`, or None if that has another shape."""


#: By the class of the tensor. Each adapter's module adds its own.
adapters: dict[type, Adapter[Any]] = {}


def adapter_for(tensor: T) -> Adapter[T]:
    for kind in type(tensor).__mro__:
        if kind in adapters:
            return adapters[kind]
    kind = type(tensor)
    hint = "; import bluefog.torch for torch's" if kind.__module__.startswith("torch") else ""
    raise TypeError(f"expected a tensor or an array, not {kind.__name__}{hint}")


def viewed(tensor: T, writable: bool, pin: bool, job: _native.Job) -> tuple[T, _native.View]:
    """`tensor` or its dense copy, and a view of that."""
    adapter = adapter_for(tensor)
    if plain := adapter.plain and adapter.plain.operands(tensor, True, pin, job):
        return tensor, plain[0][0]
    dense = adapter.dense(tensor, writable)
    return dense, adapter.view(dense, pin)
