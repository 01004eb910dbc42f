"""The program's own activities in the trace that `BLUEFOG_TIMELINE` asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

from bluefog._session import current

__all__ = ["timeline_context", "timeline_end_activity", "timeline_start_activity"]


def timeline_start_activity(tensor_name: str, activity_name: str) -> bool:
    """Begin an activity. Returns false if no timeline is being written."""
    session = current()
    if session.timeline is None:
        return False
    span = session.timeline.begin(_text(activity_name), _text(tensor_name))
    session.activities.setdefault(tensor_name, []).append(span)
    return True


def timeline_end_activity(tensor_name: str) -> bool:
    """End the latest activity of `tensor_name`. Returns false if it has none."""
    activities = current().activities
    if tensor_name not in activities:
        return False
    activities[tensor_name].pop().end()
    if not activities[tensor_name]:
        del activities[tensor_name]
    return True


@contextmanager
def timeline_context(tensor_name: str, activity_name: str) -> Iterator[None]:
    """The block is an activity."""
    timeline_start_activity(tensor_name, activity_name)
    try:
        yield
    finally:
        timeline_end_activity(tensor_name)


def _text(name: object) -> str:
    return str(name).encode(errors="backslashreplace").decode()
