"""A blocking operation on many arrays at once, such as the mean of a model's gradients."""

import math
from collections.abc import Sequence

from bluefog._gossip.buckets import Buckets
from bluefog._gossip.hints import hinting
from bluefog._gossip.routing import Route
from bluefog._group import Group
from bluefog._tensors.numpy import NUMPY, Array


def exchange(
    group: Group,
    arrays: Sequence[Array],
    route: Route,
    hint: str,
    name: str | None = None,
    tag: object = None,
) -> list[Array]:
    """The result of `route` for each array.

    Args:
        group: The ranks that take part.
        arrays: Left as they are.
        route: Its result is shaped like its input.
        hint: Is added to a `MismatchError`.
        name: That of the operations.
        tag: Its `repr` must be the same on the peers, as must the arrays' shapes.
    """
    # Views, since the same array may be listed twice and needs a result for each time.
    buckets = Buckets(group, NUMPY, "", [it.view() for it in arrays], limit=math.inf, tag=tag)
    with hinting(hint):
        # One at a time, so that ranks which differ in their dtypes all stop at the first.
        for bucket in buckets:
            bucket.load()
            group.job.run(route((bucket.view, bucket.spare()[1])), name)
    group.update_view()
    return buckets.in_order(bucket.spare()[0] for bucket in buckets)
