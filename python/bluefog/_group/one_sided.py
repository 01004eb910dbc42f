"""Moving data through windows. The other rank takes no part: it may be computing or asleep.

A rank's calls on one window take effect in the order in which it starts them.
"""

from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

from bluefog._arguments import as_weight
from bluefog._group.calls import Mode, Plan, blocking, nonblocking
from bluefog._group.neighbourhood import Side, WeightMap
from bluefog._group.window import Window
from bluefog._group.windows import Windows
from bluefog._native import PushSum
from bluefog._tensors.adapter import adapter_for, viewed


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


def _tensor_of(window: Window) -> Any:
    if window.tensor is None:
        raise ValueError(f"the window {window.name!r} belongs to an optimizer")
    return window.tensor


class OneSided(Windows):
    def _write(
        self,
        mode: Mode,
        adds: bool,
        tensor: Any,
        name: str,
        self_weight: SupportsFloat | None,
        dst_weights: Side | None,
        locks: bool,
    ) -> Plan[bool]:
        window = self._find(name)
        own = 1.0 if self_weight is None else as_weight(self_weight, "self_weight")
        destinations = window.topology.subset(dst_weights, "dst_weights", False)
        dense, view = viewed(tensor, own != 1, mode.background, self.job)

        def finish(_: object) -> bool:
            if own != 1:
                adapter_for(tensor).commit(tensor, dense)
            return True

        return (
            window.native.write(view, adds, own, destinations, bool(locks), self.push_sum),
            None,
            finish,
        )

    def _win_put(
        self,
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
        return self._write(mode, False, tensor, name, self_weight, dst_weights, require_mutex)

    def _win_accumulate(
        self,
        mode: Mode,
        /,
        tensor: Any,
        name: str,
        self_weight: SupportsFloat | None = None,
        dst_weights: Side | None = None,
        require_mutex: bool = False,
    ) -> Plan[bool]:
        """As `win_put`, but adds to the slots."""
        return self._write(mode, True, tensor, name, self_weight, dst_weights, require_mutex)

    def _win_get(
        self, mode: Mode, /, name: str, src_weights: Side | None = None, require_mutex: bool = False
    ) -> Plan[bool]:
        """Fill this rank's slots with its in-neighbours' registered tensors.

        Args:
            name: The window.
            src_weights: The in-neighbours to read, each with a factor; by default all, at 1.
            require_mutex: Whether to wait for each edge's mutex. An owner's own writes to its
                tensor are seen whole only if it makes them inside `win_mutex(name)`, and this is
                true.
        """
        window = self._find(name)
        sources = window.topology.subset(src_weights, "src_weights", True)
        with_p = self.push_sum != PushSum.OFF
        return window.native.get(sources, bool(require_mutex), with_p), None, lambda _: True

    win_put = blocking(_win_put, edges=None)
    win_put_nonblocking = nonblocking(_win_put, edges=None)
    win_accumulate = blocking(_win_accumulate, edges=None)
    win_accumulate_nonblocking = nonblocking(_win_accumulate, edges=None)
    win_get = blocking(_win_get, edges=None)
    win_get_nonblocking = nonblocking(_win_get, edges=None)

    def win_update(
        self,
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
        window = self._find(name)
        tensor = _tensor_of(window)
        adapter = adapter_for(tensor)
        own, sources = window.mix(self_weight, neighbor_weights, "neighbor_weights")
        result = adapter.empty_like(tensor, self.job) if clone else tensor
        output = adapter.view(result, False) if clone else None
        update = window.native.update(
            output, own, sources, bool(reset), bool(require_mutex), self.push_sum
        )
        self.job.run(update, None)
        self.update_view()
        return adapter.commit(result, result)

    def win_update_then_collect(self, name: str, require_mutex: bool = True) -> Any:
        """Add all the slots to the registered tensor, zero them, and return the tensor."""
        ones = dict.fromkeys(self._find(name).topology.in_neighbours, 1.0)
        return self.win_update(name, 1.0, ones, reset=True, require_mutex=require_mutex)

    def win_read(self, name: str, rank: SupportsIndex, reset: bool = False) -> Slot:
        """Read one in-neighbour's slot. With `reset`, zero it and its p in the same moment."""
        window = self._find(name)
        tensor = _tensor_of(window)
        adapter = adapter_for(tensor)
        [(source, _)] = window.topology.subset([rank], "rank", True)
        copy = adapter.empty_like(tensor, self.job)
        operation, reading = window.native.read(adapter.view(copy, False), source, bool(reset))
        self.job.run(operation, None)
        facts = reading.facts()
        assert facts is not None
        return Slot(copy, *facts)
