"""A child process that ends when its parent does.

bfrun stops and cleans up everything below it once it gets SIGTERM, but it would not notice that
its parent has died. So we ask the kernel to send that signal.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

#: Seconds that a child gets to exit after SIGTERM. It must exceed bfrun's --grace-period.
STOP_TIMEOUT = 8
PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl


def end_with(parent: int, how: signal.Signals) -> None:
    """Call this after a fork. The child gets signal `how` when the thread that forked it ends."""
    _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(how))
    if os.getppid() != parent:
        os._exit(1)


class Child(Popen[bytes]):
    """A `Popen` that is stopped at the end of its `with` block, and keeps the end of its stderr."""

    def __init__(self, command: Sequence[str], stdout: Any = DEVNULL, **options: Any) -> None:
        options |= {"bufsize": 0, "stdin": DEVNULL, "stdout": stdout, "stderr": PIPE}
        tie = partial(end_with, os.getpid(), signal.SIGTERM)
        # A new session, since Ctrl-C and a notebook's interrupt go to a whole process group.
        super().__init__(command, start_new_session=True, preexec_fn=tie, **options)
        self._tail = b""
        self._reader = threading.Thread(target=self._read, args=[self.stderr], daemon=True)
        self._reader.start()

    def _read(self, stderr: Any) -> None:
        with stderr:
            while chunk := stderr.read(1 << 16):
                self._tail = (self._tail + chunk)[-4000:]

    def stderr_tail(self) -> str:
        if self.poll() is not None:
            self._reader.join(STOP_TIMEOUT)
        return self._tail.decode(errors="replace").strip()

    def __exit__(self, *_: object) -> None:
        self.terminate()
        with suppress(TimeoutExpired):
            self.wait(STOP_TIMEOUT)
        self.kill()
        self.wait()
        self._reader.join(STOP_TIMEOUT)  # The child's own children hold its stderr too.
