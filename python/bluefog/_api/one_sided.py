"""Moving data through windows. The other rank takes no part: it may be computing or asleep.

A rank's calls on one window take effect in the order in which it starts them.
"""

from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

from bluefog._adapter import adapter_for, viewed
from bluefog._api.windows import find
from bluefog._calls import Handle, Mode, Plan, blocking, nonblocking, poll, wait
from bluefog._native import PushSum
from bluefog._neighbourhood import Side, WeightMap, as_weight
from bluefog._session import current, take_losses
from bluefog._window import Window

__all__ = [
    "Slot",
    "neighbor_win_accumulate",
    "neighbor_win_accumulate_nonblocking",
    "neighbor_win_get",
    "neighbor_win_get_nonblocking",
    "neighbor_win_put",
    "neighbor_win_put_nonblocking",
    "win_accumulate",
    "win_accumulate_nonblocking",
    "win_get",
    "win_get_nonblocking",
    "win_poll",
    "win_put",
    "win_put_nonblocking",
    "win_read",
    "win_update",
    "win_update_then_collect",
    "win_wait",
]


def _write(
    mode: Mode,
    adds: bool,
    tensor: Any,
    name: str,
    self_weight: SupportsFloat | None,
    dst_weights: Side | None,
    locks: bool,
) -> Plan[bool]:
    session = current()
    window = find(session, name)
    own = 1.0 if self_weight is None else as_weight(self_weight, "self_weight")
    destinations = window.edges(dst_weights, "dst_weights", False)
    dense, view = viewed(tensor, own != 1, mode.background, session.job)

    def finish(_: object) -> bool:
        if own != 1:
            adapter_for(tensor).commit(tensor, dense)
        return True

    return (
        window.native.write(view, adds, own, destinations, bool(locks), session.push_sum),
        None,
        finish,
    )


def _win_put(
    mode: Mode,
    /,
    tensor: Any,
    name: str,
    self_weight: SupportsFloat | None = None,
    dst_weights: Side | None = None,
    require_mutex: bool = False,
) -> Plan[bool]:
    """Overwrite this rank's slot at its out-neighbours. On return, they can see it.

    Args:
        tensor: Of the window's dtype and shape. It need not be the registered one.
        name: The window.
        self_weight: Scales `tensor` in place afterwards.
        dst_weights: The out-neighbours to write to, each with a factor; by default all, at 1.
        require_mutex: Whether to wait for each edge's mutex. The write is atomic either way.
    """
    return _write(mode, False, tensor, name, self_weight, dst_weights, require_mutex)


def _win_accumulate(
    mode: Mode,
    /,
    tensor: Any,
    name: str,
    self_weight: SupportsFloat | None = None,
    dst_weights: Side | None = None,
    require_mutex: bool = False,
) -> Plan[bool]:
    """As `win_put`, but adds to the slots."""
    return _write(mode, True, tensor, name, self_weight, dst_weights, require_mutex)


def _win_get(
    mode: Mode, /, name: str, src_weights: Side | None = None, require_mutex: bool = False
) -> Plan[bool]:
    """Fill this rank's slots with its in-neighbours' registered tensors.

    Args:
        name: The window.
        src_weights: The in-neighbours to read, each with a factor; by default all, at 1.
        require_mutex: Whether to wait for each edge's mutex. An owner's own writes to its tensor
            are seen whole only if it makes them inside `win_mutex(name)`, and this is true.
    """
    session = current()
    window = find(session, name)
    sources = window.edges(src_weights, "src_weights", True)
    with_p = session.push_sum != PushSum.OFF
    return window.native.get(sources, bool(require_mutex), with_p), None, lambda _: True


win_put = neighbor_win_put = blocking(_win_put, one_sided=True)
win_put_nonblocking = neighbor_win_put_nonblocking = nonblocking(_win_put, one_sided=True)
win_accumulate = neighbor_win_accumulate = blocking(_win_accumulate, one_sided=True)
win_accumulate_nonblocking = neighbor_win_accumulate_nonblocking = nonblocking(
    _win_accumulate, one_sided=True
)
win_get = neighbor_win_get = blocking(_win_get, one_sided=True)
win_get_nonblocking = neighbor_win_get_nonblocking = nonblocking(_win_get, one_sided=True)


def win_poll(handle: Handle[bool]) -> bool:
    """Whether a nonblocking transfer has ended."""
    return poll(handle)


def win_wait(handle: Handle[bool]) -> bool:
    """Wait for a nonblocking transfer. Returns true; a failure raises."""
    return wait(handle)


def _tensor_of(window: Window) -> Any:
    if window.tensor is None:
        raise ValueError(f"the window {window.name!r} belongs to an optimizer")
    return window.tensor


def win_update(
    name: str,
    self_weight: SupportsFloat | None = None,
    neighbor_weights: WeightMap | None = None,
    reset: bool = False,
    clone: bool = False,
    require_mutex: bool = False,
) -> Any:
    """Mix the registered tensor with the slots, in place, and return it. The call is local.

    Args:
        name: The window.
        self_weight: The weight of the tensor. By default the static graph gives all weights.
        neighbor_weights: The weight of each slot to use. It goes together with `self_weight`.
        reset: Whether to zero those slots afterwards.
        clone: Whether to leave the tensor alone, and return a new one.
        require_mutex: Whether to wait for the mutexes of those slots.
    """
    session = current()
    window = find(session, name)
    tensor = _tensor_of(window)
    adapter = adapter_for(tensor)
    own, sources = window.mix(self_weight, neighbor_weights, "neighbor_weights")
    result = adapter.empty_like(tensor, session.job) if clone else tensor
    output = adapter.view(result, False) if clone else None
    update = window.native.update(
        output, own, sources, bool(reset), bool(require_mutex), session.push_sum
    )
    session.job.run(update, None)
    take_losses()
    return adapter.commit(result, result)


def win_update_then_collect(name: str, require_mutex: bool = True) -> Any:
    """Add all the slots to the registered tensor, zero them, and return the tensor."""
    ones = dict.fromkeys(find(current(), name).topology.in_neighbours, 1.0)
    return win_update(name, 1.0, ones, reset=True, require_mutex=require_mutex)


class Slot(NamedTuple):
    """What one in-neighbour has written, as it was at one moment."""

    #: A copy of the contents.
    tensor: Any
    #: The puts, accumulates and gets that have reached the slot since the window was created.
    writes: int
    #: Seconds since the last of them, or None if there has been none.
    age: float | None
    #: The slot's push-sum weight.
    p: float


def win_read(name: str, rank: SupportsIndex, reset: bool = False) -> Slot:
    """Read one in-neighbour's slot. With `reset`, zero it and its p in the same moment."""
    session = current()
    window = find(session, name)
    tensor = _tensor_of(window)
    adapter = adapter_for(tensor)
    [(source, _)] = window.edges([rank], "rank", True)
    copy = adapter.empty_like(tensor, session.job)
    operation, reading = window.native.read(adapter.view(copy, False), source, bool(reset))
    session.job.run(operation, None)
    facts = reading.facts()
    assert facts is not None
    return Slot(copy, *facts)
