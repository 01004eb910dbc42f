"""A blocking operation on many arrays at once, such as the mean of a model's gradients."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bluefog._default_group import default_group
from bluefog._gossip.buckets import Buckets
from bluefog._gossip.routing import Route
from bluefog._tensors.numpy import NUMPY, Array
from bluefog.errors import MismatchError


@contextmanager
def hinting(hint: str) -> Iterator[None]:
    """Adds the hint to a `MismatchError` of the block."""
    try:
        yield
    except MismatchError as error:
        raise MismatchError(f"{error}; {hint}") from None


def exchange(
    arrays: Sequence[Array], route: Route, hint: str, name: str | None = None, tag: object = None
) -> list[Array]:
    """The result of `route` for each array.

    Args:
        arrays: Left as they are.
        route: Its result is shaped like its input.
        hint: Is added to a `MismatchError`.
        name: That of the operations.
        tag: Its `repr` must be the same on the peers, as must the arrays' shapes.
    """
    group = default_group()
    # Views, since the same array may be listed twice and needs a result for each time.
    buckets = Buckets(group, NUMPY, "", [it.view() for it in arrays], limit=math.inf, tag=tag)
    with hinting(hint):
        # One at a time, so that ranks which differ in their dtypes all stop at the first.
        for bucket in buckets:
            bucket.load()
            group.job.run(route((bucket.view, bucket.spare()[1])), name)
    group.update_view()
    return buckets.in_order(bucket.spare()[0] for bucket in buckets)
