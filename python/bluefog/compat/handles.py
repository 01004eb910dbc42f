"""Bluefog's other names for `poll` and `wait`."""

from bluefog._group.calls import Handle, poll, wait

__all__ = ["synchronize", "win_poll", "win_wait"]

synchronize = wait


def win_poll(handle: Handle[bool]) -> bool:
    """Whether a nonblocking transfer has ended."""
    return poll(handle)


def win_wait(handle: Handle[bool]) -> bool:
    """Wait for a nonblocking transfer. Returns true; a failure raises."""
    return wait(handle)
