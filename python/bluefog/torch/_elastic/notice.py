"""SIGTERM: the notice that a spot machine, Slurm or Kubernetes gives before it ends a process."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

#: The status of a process that SIGTERM has ended, as a shell reports it.
STATUS = 128 + signal.SIGTERM

#: It stays set, so that a notice in the last step of one loop ends the next.
has_come = False


@contextmanager
def listening(on_notice: Callable[[], None]) -> Iterator[None]:
    """In the block, SIGTERM only calls `on_notice`, and the program's handler if it has one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier, pid = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL, os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        global has_come
        if os.getpid() != pid:
            # A forked child, such as a pool's worker, must still end when it is told to.
            signal.signal(number, earlier)
            return signal.raise_signal(number)
        has_come = True
        on_notice()
        if callable(earlier):
            earlier(number, frame)

    signal.signal(signal.SIGTERM, handle)
    is_exiting = False
    try:
        yield
    except SystemExit:
        # The notice may come twice, from a launcher and from the machine.
        is_exiting = has_come
        raise
    finally:
        is_ours = signal.getsignal(signal.SIGTERM) is handle
        if is_ours and not is_exiting and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, earlier)
