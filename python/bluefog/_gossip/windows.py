"""A window on each bucket of a `Gossip`, for algorithms in which no rank waits for another."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from bluefog._gossip.buckets import Bucket, Buckets, Tensor
from bluefog._gossip.exchanges import wait_for_all
from bluefog._gossip.routing import refuse_sum
from bluefog._group import Group
from bluefog._group.neighbourhood import Edges, Neighbourhood
from bluefog._group.window import Window
from bluefog._native import Operation, PushSum


class _BucketWindow(Window):
    """A bucket's window. It may outlive its owner, since a slower neighbour may still write."""

    def __init__(
        self, name: str, bucket: Bucket, topology: Neighbourhood, owner: object, tensors: Buckets
    ) -> None:
        super().__init__(name, bucket.view, topology)
        self.owner, self.tensors = weakref.ref(owner), list(map(weakref.ref, tensors.tensors))
        #: The in-neighbours whose slots are older than a write by the program.
        self.outdated: set[int] = set()


def free_unused_windows(group: Group, tensors: Sequence[Tensor]) -> None:
    """Collective, for a new `Gossip` of these tensors. Frees the windows that an earlier one has
    on them, and those whose `Gossip` all ranks have dropped."""
    windows = [it for it in group.windows.values() if isinstance(it, _BucketWindow)]
    if not windows:
        return
    # An optimizer and its gossip form a cycle.
    gc.collect()
    taken = set(map(id, tensors))
    unused = {
        window.name
        for window in windows
        if window.owner() is None or any(id(tensor()) in taken for tensor in window.tensors)
    }
    for name in sorted(unused.intersection(*group.allgather_object(unused))):
        group.win_free(name)


class BucketWindows:
    """All windows of one `Gossip`. Slots start empty, since a script may still load parameters."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buckets: Buckets | None = None
        self._windows: list[_BucketWindow] = []

    def _still_open(self) -> list[_BucketWindow]:
        return [it for it in self._windows if self._group.windows.get(it.name) is it]

    def _pairs(self) -> Iterator[tuple[_BucketWindow, Bucket]]:
        return zip(self._windows, self._buckets or (), strict=False)

    @property
    def are_open(self) -> bool:
        """False once they have been freed, also by `win_free`."""
        return bool(self._windows) and self._still_open() == self._windows

    @property
    def topology(self) -> Neighbourhood:
        return self._windows[0].topology

    def open(self, buckets: Buckets, topology: Neighbourhood, prefix: str) -> None:
        """Open a window on each bucket. Collective, unless the same tensors already have them."""
        if buckets is self._buckets and self.are_open:
            return
        for bucket in buckets:
            bucket.adapter.keep_in_place(bucket.dense, self._group.window_on)
        # Other tensors of the same shapes must not meet what the slots hold.
        held = self._buckets.tensors if self._buckets else []
        if list(map(id, held)) == list(map(id, buckets.tensors)) and self.are_open:
            with suppress(ValueError):
                for window, bucket in zip(self._windows, buckets, strict=True):
                    window.move_to(bucket.view, self._group.job)
                self._buckets = buckets
                return
        self.free()
        for bucket in buckets:
            bucket.load()
            window = _BucketWindow(prefix + bucket.name, bucket, topology, self, buckets)
            self._group.open_window(window, zero_init=True)
            self._windows.append(window)
        self._buckets = buckets

    def free(self, is_idle: bool = False) -> None:
        """Collective, unless the job `is_idle`: no rank uses its windows until all have done so."""
        for window in self._still_open():
            if is_idle:
                self._group.windows.pop(window.name).native.close()
            else:
                self._group.win_free(window.name)
        self._windows, self._buckets = [], None

    def load(self, publish: bool) -> None:
        """Copy the tensors into the windows. With `publish`, let neighbours get the new values."""
        for window, bucket in self._pairs():
            bucket.load()
            if publish:
                window.publish(self._group.job)

    def _transfer(self, operation: Callable[[Window], Operation]) -> None:
        wait_for_all([self._group.job.start(operation(it), None) for it in self._windows])

    def _update(self, window: Window, own: float, slots: Edges, collects: bool = False) -> None:
        kind = PushSum.DIVIDED if collects else PushSum.OFF
        self._group.job.run(window.native.update(None, own, slots, collects, False, kind), None)

    def put(self, destinations: Edges) -> None:
        """Overwrite this rank's slots at these neighbours."""
        self._transfer(
            lambda it: it.native.write(it.view, False, 1.0, destinations, False, PushSum.OFF)
        )

    def get(self, sources: Edges) -> None:
        """Fill this rank's slots with these neighbours' tensors."""
        self._transfer(lambda it: it.native.get(sources, False, False))

    def mix(self) -> None:
        """The graph's mix, with the rank's own value in place of neighbours not yet heard from."""
        own, sources = self.topology.own_weight, self.topology.sources
        refuse_sum(own + sum(weight for _, weight in sources))
        for window, bucket in self._pairs():
            if window.outdated:
                window.outdated -= {rank for rank, arrivals in window.native.versions() if arrivals}
            is_heard = window.native.has_heard_from
            heard = [it for it in sources if is_heard(it[0]) and it[0] not in window.outdated]
            self._update(window, own + sum(it[1] for it in sources if it not in heard), heard)
            bucket.store()

    def ignore_slots(self, tensors: Iterable[Tensor]) -> None:
        """Keep what the neighbours have sent so far out of the mix of these tensors."""
        ids = set(map(id, tensors))
        for window, bucket in self._pairs():
            if ids.intersection(map(id, bucket.tensors)):
                window.outdated = set(window.topology.in_neighbours)
                # This update changes no value, but restarts the count of arrivals.
                self._update(window, 1.0, [])

    # The rest is for push-sum. There each window has a weight p, and a slot holds a sum of p x.

    def give(self, own: float, shares: Edges, least: float) -> None:
        """Add shares of (p x, p) to the neighbours' slots. Send nothing if p is below `least`."""

        def operation(window: Window) -> Operation:
            parts = (own, shares) if window.native.p >= least else (1.0, [])
            return window.native.write(window.view, True, *parts, False, PushSum.DIVIDED)

        self._transfer(operation)

    def collect(self) -> None:
        """Add the slots to (p x, p), and empty them."""
        for window, bucket in self._pairs():
            self._update(window, 1.0, window.topology.subset(None, "", True), collects=True)
            bucket.store()

    def weights(self) -> list[float]:
        """The p of each window."""
        return [window.native.p for window in self._windows]

    def set_weights(self, weights: Iterable[float]) -> None:
        for window, p in zip(self._windows, weights, strict=False):
            window.native.p = p

    def weighted_tensors(self) -> list[tuple[Tensor, float]]:
        return [(x, window.native.p) for window, bucket in self._pairs() for x in bucket.tensors]

    def shares(self) -> Iterator[tuple[Tensor, Tensor, float]]:
        """For each tensor and each slot that is not empty: the tensor, the slot's x, and its p."""
        for window, bucket in self._pairs():
            for source in window.topology.in_neighbours:
                sums, view = bucket.new_buffers()
                operation, reading = window.native.read(view, source, False)
                self._group.job.run(operation, None)
                if (facts := reading.facts()) and (p := facts[2]):
                    yield from ((x, it / p, p) for x, it in zip(bucket.tensors, sums, strict=True))
