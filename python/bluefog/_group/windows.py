"""Creating, freeing, inspecting and locking windows. `one_sided.py` moves data through them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex

from bluefog import _native, _turns
from bluefog._group.base import GroupState
from bluefog._group.window import Window
from bluefog._tensors.adapter import adapter_for, viewed


class Windows(GroupState):
    def _registered(self, tensor: Any, pin: bool) -> _native.View:
        dense, view = viewed(tensor, True, pin, self.job)
        if dense is not tensor:
            raise ValueError(
                "a window shares its tensor's memory, so the tensor must be a plain contiguous one"
            )
        if pin:
            adapter_for(tensor).keep_in_place([tensor], self.window_on)
        return view

    def _find(self, name: str) -> Window:
        """The window of that name. If its tensor has moved, register the new memory first."""
        if (window := self.windows.get(name)) is None:
            raise ValueError(f"there is no window {name!r}; the windows are {sorted(self.windows)}")
        # Assigning to a tensor's `.data` moves it.
        tensor = window.tensor
        if tensor is not None and not window.view.coincides(self._registered(tensor, False)):
            window.move_to(self._registered(tensor, True), self.job)
        return window

    def open_window(self, window: Window, zero_init: bool) -> None:
        """Collective."""
        self.job.run(window.native.create(zero_init), None)
        self.windows[window.name] = window

    def win_create(self, tensor: Any, name: str, zero_init: bool = False) -> bool:
        """Register a tensor, and give each in-neighbour a slot like it to write. All ranks call it.

        Args:
            tensor: Contiguous, with the same dtype and shape on all ranks. It is not copied.
            name: How later calls refer to the window.
            zero_init: Whether the slots start as zero, rather than as copies of `tensor`.

        Returns:
            False, with nothing changed, if the name is in use.
        """
        with self.preparing():
            if not isinstance(name, str):
                raise TypeError(f"a window's name must be a string, not {name!r}")
            if name in self.windows:
                return False
            view = self._registered(tensor, True)
        self.open_window(Window(name, view, self.topology, tensor), bool(zero_init))
        return True

    def win_free(self, name: str | None = None) -> bool:
        """Free a window, or all, once every rank's transfers have ended. All ranks call it."""
        with self.preparing():
            if name is not None and name not in self.windows:
                self._find(name)
        for freed in sorted(self.windows) if name is None else [name]:
            self.job.run(self.windows[freed].native.free(), None)
            del self.windows[freed]
        return True

    def get_current_created_window_names(self) -> list[str]:
        """The windows' names, sorted."""
        return sorted(self.windows)

    def get_win_version(self, name: str) -> dict[int, int]:
        """For each in-neighbour, the puts and gets that reached its slot since `win_update`."""
        _turns.pause()
        return dict(self._find(name).native.versions())

    def turn_on_win_ops_with_associated_p(self) -> None:
        """From now on, each window call does to the push-sum weight p what it does to the tensor.

        p starts as 1 for the tensor and 0 in each slot. In push-sum, tensor / p tends to the mean.
        """
        self.push_sum = _native.PushSum.ON

    def turn_off_win_ops_with_associated_p(self) -> None:
        """From now on this rank's calls leave p alone."""
        self.push_sum = _native.PushSum.OFF

    def win_associated_p(self, name: str) -> float:
        """The weight p of the registered tensor."""
        return self._find(name).native.p

    @contextmanager
    def win_mutex(
        self, name: str, for_self: bool = False, ranks: Iterable[SupportsIndex] | None = None
    ) -> Iterator[None]:
        """Hold the mutexes of some of a window's edges. A rank that holds one may take it again.

        Args:
            name: The window.
            for_self: If true, those of this rank's own slots; if not, of its slots at its
                neighbours.
            ranks: Which neighbours; by default all on that side.
        """
        window, own = self._find(name), bool(for_self)
        peers = sorted({rank for rank, _ in window.topology.subset(ranks, "ranks", own)})
        held = window.held
        held.update((own, peer) for peer in peers)
        try:
            self.job.run(window.native.lock(peers, own, True), None)
            yield
            if self.windows.get(name) is window:
                window.publish(self.job)
        finally:
            held.subtract((own, peer) for peer in peers)
            if self.windows.get(name) is window:
                released = [peer for peer in peers if not window.held[own, peer]]
                self.job.run(window.native.lock(released, own, False), None)

    @contextmanager
    def win_lock(self, name: str) -> Iterator[None]:
        """Only checks that the window exists, since every call on a window is atomic anyway."""
        self._find(name)
        yield
