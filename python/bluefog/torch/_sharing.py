"""Refuses to move a window's tensor into shared memory.

`share_memory_()` and `torch.multiprocessing` free the old memory, which nothing can pin against
them, and a neighbour's get would then read it.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import UntypedStorage

from bluefog._session import served_windows


def _guarded(share: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(share)
    def guard(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        for window in served_windows():
            if (
                window.view.overlaps(storage.data_ptr(), storage.nbytes())
                and not storage.is_shared()
            ):
                raise RuntimeError(
                    f"cannot move the memory of window {window.name!r}; call share_memory_() "
                    "before making the window or wrapping the optimizer, or share a clone()"
                )
        return share(storage, *args, **kwargs)

    return guard


def guard_windows() -> None:
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(UntypedStorage, name, _guarded(getattr(UntypedStorage, name)))
