"""Labels the calling thread, so that unnamed calls from different threads never match.

Unnamed calls match in order, but two threads may make their calls in a different order on each
rank. So each such call carries a label, which the engine compares with the peers' labels. A label
is a hash of the function that the thread runs, which is the same on all ranks, unlike the thread's
id or default name.
"""

import os
import sys
import threading
import traceback
import zlib
from _thread import _count as other_threads
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from weakref import WeakKeyDictionary

#: Matches every label.
_ANY = 0
#: The main thread's label. Threads that Python did not start, such as autograd's, share it.
_MAIN = 1
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
#: The packages whose frames lie between a pool's worker and its task.
_WRAPPERS = ("threading", "concurrent", "multiprocessing", "joblib", "contextlib", "torch")


class _Own(threading.local):
    #: None until the thread's first call, and always in a pool's worker.
    label: int | None = None


_own = _Own()
#: Tells apart the threads that run one function at the same time.
_numbers: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()
#: For a pool's worker, its latest task that was seen beside another of the same function.
_racing: WeakKeyDictionary[threading.Thread, FrameType] = WeakKeyDictionary()
_acting = threading.Lock()


def label_for_call() -> int:
    """The label for an unnamed call. The Rust extension calls this function."""
    return (_own.label or label()) if other_threads() else _ANY


def act_as_main() -> None:
    """For a thread that runs a simulated rank."""
    _own.label = _MAIN


def label() -> int:
    """The calling thread's label, of 32 bits."""
    if _own.label is None:
        thread = threading.current_thread()
        if _is_in_pool(thread):
            return _label_of_task(thread)
        is_main = thread is threading.main_thread() or isinstance(thread, threading._DummyThread)
        _own.label = _MAIN if is_main else _label_of_thread(thread)
    return _own.label


@contextmanager
def acting_for(owner: int) -> Iterator[None]:
    """Make unnamed calls under another thread's label. Two such blocks at once have no order."""
    earlier, is_only = _own.label, _acting.acquire(blocking=False)
    try:
        _own.label = owner if is_only else _unmatched()
        yield
    finally:
        _own.label = earlier
        if is_only:
            _acting.release()


def _hashed(text: bytes) -> int:
    return max(zlib.crc32(text), _MAIN + 1)


def _unmatched() -> int:
    """A label that no peer has. The ranks may have seeded `random` alike."""
    return _hashed(os.urandom(8))


def _function_of(thread: threading.Thread) -> str:
    target = getattr(thread, "_target", None) or thread
    return getattr(target, "__qualname__", type(target).__qualname__)


def _label_of_thread(thread: threading.Thread) -> int:
    """Threads of one function are numbered in the order of their starts."""
    function, number = _function_of(thread), 0
    alike = [each for each in threading.enumerate() if _function_of(each) == function]
    for each in sorted(filter(threading.Thread.is_alive, alike), key=lambda it: it.native_id or 0):
        number = _numbers.setdefault(each, number + 1)
    return _hashed(f"{function} {_numbers[thread]}".encode())


def _is_in_pool(thread: threading.Thread) -> bool:
    return getattr(getattr(thread, "_target", None), "__module__", None) in _POOLS


def _task_of(innermost: FrameType | None) -> FrameType | None:
    """The frame of the function that a pool's worker was given, or None if it is idle."""
    for frame, _ in reversed(list(traceback.walk_stack(innermost) if innermost else ())):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _WRAPPERS:
            return frame
    return None


def _function_in(frame: FrameType) -> str:
    """With its line, since many functions are called `<lambda>` or `run`."""
    return f"{frame.f_code.co_name} {frame.f_code.co_firstlineno}"


def _label_of_task(worker: threading.Thread) -> int:
    """Any worker may get any task, so nothing tells apart two tasks that run one function."""
    task = _task_of(sys._getframe())
    assert task
    function = _function_in(task)
    if others := [it for it in threading.enumerate() if it is not worker and _is_in_pool(it)]:
        frames = sys._current_frames()
        for other in others:
            theirs = _task_of(frames.get(other.ident or 0))
            if theirs and _function_in(theirs) == function:
                # Mark both tasks for good, since on a peer they may end in the other order.
                _racing[worker], _racing[other] = task, theirs
        # `frames` holds this frame, and that cycle would keep the call's tensors alive.
        frames.clear()
    return _unmatched() if _racing.get(worker) is task else _hashed(function.encode())
