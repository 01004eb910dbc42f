"""What a rank does as its interpreter exits."""

import atexit
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable

from bluefog import _native
from bluefog._process import timeline
from bluefog.errors import PeerLostError, StallError

GPU_DRAIN_SECONDS = 30

#: Tests that recognize a `PeerLostError` or `StallError` inside a framework's own exception.
signs_of_a_peer: list[Callable[[BaseException], bool]] = []


def register(job: _native.Job) -> None:
    atexit.register(_end_timelines)
    atexit.register(_drain_gpus, job)
    # Before the interpreter waits for other threads, which `atexit` would come after.
    threading._register_atexit(_announce_failure, os.getpid())  # type: ignore[attr-defined]
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and module.get_start_method(True) != "spawn":
        util = importlib.import_module("multiprocessing.util")
        util.Finalize(None, _leave_forked, (job,), exitpriority=0)


def _has_forked_process_failed() -> bool:
    """`multiprocessing` does not say. Checked against Python 3.11, whose finalizers run while the
    exception passes through `_bootstrap`, and 3.13, where its caller has the exit code by then."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_bootstrap":
            error = sys.exc_info()[1]
            return bool(error.code if isinstance(error, SystemExit) else error)
        if frame.f_globals.get("__package__") == "multiprocessing" and "code" in frame.f_locals:
            return bool(frame.f_locals["code"])
    return False


def _leave_forked(job: _native.Job) -> None:
    """A process that `multiprocessing` has forked ends by `os._exit`, which runs no handlers."""
    _end_timelines()
    if not _has_forked_process_failed():
        _drain_gpus(job)
        job.leave()


def _end_timelines() -> None:
    """Close the timelines now, since a signal may end the process before the extension does so."""
    for each in timeline.opened.values():
        each.end(_has_failed())


def _has_failed() -> bool:
    """Whether an uncaught exception is ending the program."""
    # The interpreter sets last_traceback then. So do a prompt, and libraries such as pytest and
    # tkinter for what they catch, but their tracebacks do not begin at the outermost frame.
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return False
    last = getattr(sys, "last_traceback", None)
    return last is not None and last.tb_frame.f_back is None


def _stems_from_a_peer(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PeerLostError | StallError) or any(s(error) for s in signs_of_a_peer):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _announce_failure(pid: int) -> None:
    if pid == os.getpid() and _has_failed():
        _native.announce_failure(_stems_from_a_peer(sys.last_value))


def _drain_gpus(job: _native.Job) -> None:
    """Finish the GPU transfers that peers still need, before CUDA shuts down."""
    if not _has_failed():
        job.drain_gpus(GPU_DRAIN_SECONDS)
