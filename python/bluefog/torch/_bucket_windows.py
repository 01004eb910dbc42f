"""A window on each of an optimizer's buckets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import ClassVar

from torch import Tensor

from bluefog import _native
from bluefog._api.windows import open_window, win_free
from bluefog._neighbourhood import Neighbourhood
from bluefog._session import current
from bluefog._window import Window
from bluefog.torch._buckets import Bucket, Buckets, wait_for_all


class BucketWindows:
    """The slots start empty, since scripts load or broadcast parameters after wrapping."""

    #: Those that have windows, in order of creation. They outlive their optimizers, as windows do.
    _in_use: ClassVar[list["BucketWindows"]] = []

    @classmethod
    def free_those_on(cls, parameters: Sequence[Tensor]) -> None:
        """Collective. For a wrapper that takes these parameters over from earlier ones."""
        taken = set(map(id, parameters))
        for other in list(cls._in_use):
            if not other._open() or not taken.isdisjoint(other._held()):
                other.free()

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._buckets: Buckets | None = None
        self._windows: list[Window] = []

    def _open(self) -> list[Window]:
        return [w for w in self._windows if current().windows.get(w.name) is w]

    def _held(self) -> list[int]:
        return list(map(id, self._buckets.tensors)) if self._buckets else []

    def follow(self, buckets: Buckets, topology: Neighbourhood) -> None:
        """Put the windows on `buckets`. Collective, unless they are the same or have only moved."""
        # Other parameters of the same shapes must not meet what the slots hold.
        is_same = self._held() == list(map(id, buckets.tensors))
        if is_same and self._windows and self._open() == self._windows:
            with suppress(ValueError):
                for window, bucket in zip(self._windows, buckets, strict=True):
                    window.move_to(bucket.view, current().job)
                self._buckets = buckets
                return
        self.free()
        for bucket in buckets:
            bucket.load()
            window = Window(self._prefix + bucket.name, bucket.view, topology)
            open_window(window, zero_init=True)
            self._windows.append(window)
        self._buckets = buckets
        self._in_use.append(self)

    def free(self) -> None:
        """Collective."""
        for window in self._open():
            win_free(window.name)
        self._windows, self._buckets = [], None
        with suppress(ValueError):
            self._in_use.remove(self)

    def __iter__(self) -> Iterator[Window]:
        return iter(self._windows)

    def with_buckets(self) -> Iterator[tuple[Window, Bucket]]:
        return zip(self, self._buckets or (), strict=False)

    def load(self) -> None:
        """Bring what neighbours can see up to date."""
        for bucket in self._buckets or ():
            bucket.load()

    def transfer(self, operation: Callable[[Window], _native.Operation]) -> None:
        """Run a put, get or accumulate on all the windows at once."""
        job = current().job
        wait_for_all([job.start(operation(window), None) for window in self])

    def update(self, operation: Callable[[Window], _native.Operation]) -> None:
        """Run an update on each window, and bring the parameters up to date."""
        for window, bucket in self.with_buckets():
            current().job.run(operation(window), None)
            bucket.store()
