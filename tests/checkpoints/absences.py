"""Ranks that vanish from a checkpoint's collectives, as dead ones do, though they live on."""

import itertools
from contextlib import suppress
from unittest import mock

import bluefog.torch as bf
from bluefog._default_group import default_group


class _Vanished(BaseException):
    pass


def with_vanishing(action, calls):
    """Runs `action`. Each rank in `calls` takes part in only that many collectives.

    Returns the result, and the ranks that did vanish.
    """
    count, result, has_vanished = itertools.count(), None, True

    def allgather_object(report):
        if next(count) == calls.get(bf.rank()):
            raise _Vanished
        return [
            each for each in default_group().gather_by_rank(report).values() if each is not None
        ]

    try:
        with (
            mock.patch.object(default_group(), "allgather_object", allgather_object),
            suppress(_Vanished),
        ):
            result, has_vanished = action(), False
    finally:
        while any(bf.allgather_object(None)):
            pass
    return result, [rank for rank, gone in enumerate(bf.allgather_object(has_vanished)) if gone]


def among(ranks, action):
    """Runs `action` as if the job had only these ranks. The others get None."""
    return with_vanishing(action, {rank: 0 for rank in range(bf.size()) if rank not in ranks})[0]
