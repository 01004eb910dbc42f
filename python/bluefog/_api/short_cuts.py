"""Makes the usual forms of the usual blocking calls one native call each.

The general way passes through several layers of Python, which take as long as a small exchange. A
short cut declines all that is not plain, bad input included, and leaves that to the general way.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from bluefog._default_group import as_group, default_group
from bluefog._group import Group
from bluefog._native import Weights
from bluefog._tensors.adapter import adapters

Function = TypeVar("Function", bound=Callable[..., Any])

_ROUND_OF_A_SCHEDULE = {"self_weight", "src_weights", "dst_weights"}


def with_short_cut(general: Function, *, is_gossip: bool, in_place: bool) -> Function:
    """`general` is a form of `neighbor_allreduce`, or else of `allreduce`."""

    @wraps(general)
    def function(*args: Any, group: Group | None = None, **options: Any) -> Any:
        adapter = adapters.get(type(args[0])) if len(args) == 1 else None
        if adapter is None or (plain := adapter.plain) is None:
            return general(*args, group=group, **options)
        result, group = None, default_group() if group is None else as_group(group)
        if not options:
            if is_gossip:
                result = plain.gossip(args[0], group.topology.default, in_place, group.job)
            elif group.journal is None or group.loop_optimizers is not None:
                result = plain.mean(args[0], in_place, group.job)
        elif is_gossip and options.keys() == _ROUND_OF_A_SCHEDULE and not group.per_edge:
            sides = options["src_weights"], options["dst_weights"]
            if weights := Weights.plain(options["self_weight"], *sides, group.size):
                result = plain.gossip(args[0], weights, in_place, group.job)
        if result is None:
            return general(*args, group=group, **options)
        if group.survives:
            group.update_view()
        return result

    return cast(Function, function)
