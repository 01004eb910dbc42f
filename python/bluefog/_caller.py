"""Finds the line of the user's program that called the library, for errors and warnings."""

import sys
import threading
import traceback
import warnings
from types import FrameType

#: The packages whose frames may lie between the program's line and ours.
_LIBRARIES = ("bluefog", "torch", "tensorflow", "keras", "jax", "optax", "contextlib")


def _program_frame() -> tuple[int, FrameType | None]:
    """The innermost frame of the program, and its depth counted from the caller's."""
    for depth, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return depth, frame
    return 1, None


def place() -> str | None:
    """The file and line in the user's program that led to this call."""
    _, frame = _program_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points to the line in the user's program."""
    warnings.warn(message, category, stacklevel=_program_frame()[0])


def is_alone() -> bool:
    """Whether no other thread could make a call. Daemons, such as tqdm's, do not count."""
    own = threading.current_thread()
    return all(thread is own or thread.daemon for thread in threading.enumerate())
