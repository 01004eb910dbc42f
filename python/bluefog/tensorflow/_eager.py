"""The calls that take no tensor, such as `join` and `barrier`. They raise in a `tf.function`."""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import tensorflow as tf

from bluefog import _api
from bluefog._default_group import default_group
from bluefog.tensorflow import _host

__all__ = [
    "InferDestinationFromSourceRanks",
    "InferSourceFromDestinationRanks",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "join",
]

T = TypeVar("T")
P = ParamSpec("P")


def _eager_only(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f"call {function.__name__} outside tf.function: there it would run at each "
                "trace, rather than at each call"
            )
        return function(*args, **kwargs)

    return _host.unconverted(checked)


class _Status(NamedTuple):
    """What a rank tells the others in a drain."""

    #: The rank is only at the end of an epoch of `fit`, and will go on working.
    is_between_epochs: bool
    #: The rank has made calls since the previous drain.
    has_called: bool


class _Drains:
    """A drain is one `bluefog.numpy.join`: it lasts until every rank has run out of data.

    The callbacks drain after each epoch, so `join` on an idle rank may span several drains.
    """

    def __init__(self) -> None:
        #: The last rank to arrive, in the latest drain before which any rank had made calls.
        self._last: int | None = None

    def wait(self, is_between_epochs: bool) -> int | None:
        """Takes part in one drain. Returns the last rank, or None if any rank is still in `fit`."""
        try:
            last, notes = default_group().drain({}, _Status(is_between_epochs, _host.calls > 0))
        finally:
            _host.calls = 0
        # A rank in `bluefog.numpy.join` gives no status.
        statuses = [note or _Status(False, False) for note in notes]
        if self._last is None or any(each.has_called for each in statuses):
            self._last = last
        if any(each.is_between_epochs for each in statuses):
            return None
        last, self._last = self._last, None
        return last


drains = _Drains()


@_eager_only
def join() -> int:
    """Wait, without holding the others up, until every rank has run out of data and called this.

    Unlike `bluefog.numpy.join`, it goes on waiting through all epochs of other ranks' `model.fit`,
    although `GossipCallback` and `ReplicaCallback` join at the end of each.

    Returns:
        The last rank to join: the one that has made the most calls, in the last epoch if the work
        was that of `fit`.
    """
    while (last := drains.wait(is_between_epochs=False)) is None:
        pass
    return last


barrier = _eager_only(_api.barrier)
broadcast_object = _eager_only(_api.broadcast_object)
allgather_object = _eager_only(_api.allgather_object)
InferSourceFromDestinationRanks = _eager_only(_api.InferSourceFromDestinationRanks)
InferDestinationFromSourceRanks = _eager_only(_api.InferDestinationFromSourceRanks)
