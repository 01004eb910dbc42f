"""Collectives on Python objects. They unpickle what peers send, so they trust the job's ranks."""

import hashlib
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from bluefog._arguments import as_index
from bluefog._group.collectives import Collectives
from bluefog.errors import MismatchError, StallError

T = TypeVar("T")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Prefix the message of any error in the block with `subject`."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError, StallError) as error:
        if not str(error).startswith(f"{subject} on rank"):
            error.args = (f"{subject}: {error}",)
        raise


def first_difference(ours: list[str], theirs: list[str]) -> tuple[str, str] | None:
    pairs = zip_longest(ours, theirs, fillvalue="the next entry is missing")
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _pickled(obj: object) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)), np.uint8)


class Objects(Collectives):
    def broadcast_object(self, obj: T, root_rank: SupportsIndex = 0, name: str | None = None) -> T:
        """The picklable object of `root_rank`. What the other ranks pass is ignored."""
        with self.preparing(name):
            is_root = as_index(root_rank, self.size, "root_rank") == self.rank
            data = _pickled(obj if is_root else None)
        (length,) = self.broadcast_(np.array([len(data)]), root_rank, name)
        data = self.broadcast_(data if is_root else np.empty(length, np.uint8), root_rank, name)
        return obj if is_root else pickle.loads(data.data)

    def gather_by_rank(self, obj: T, name: str | None = None) -> dict[int, T]:
        """Every rank's object, by rank. It takes one allgather, so no rank can die halfway."""
        with self.preparing(name):
            data = _pickled((self.rank, obj))
        gathered = self.allgather(data, name)
        stream, objects = io.BytesIO(gathered.data), {}
        while stream.tell() < len(gathered):
            rank, objects[rank] = pickle.load(stream)
        return objects

    def allgather_object(self, obj: T, name: str | None = None) -> list[T]:
        """Every rank's picklable object, in order of rank. Ranks in `join`, or dead, give none."""
        return list(self.gather_by_rank(obj, name).values())

    def agree(self, operation: str, facts: list[str], name: str | None = None) -> None:
        """Collective. Unless all ranks list the same facts, all raise the first difference."""
        facts = [f"the call is {operation}", *facts]
        digest = hashlib.sha256(repr(facts).encode()).digest()
        digests = self.allgather(np.frombuffer(digest, np.int64)[:1], name)
        if np.any(digests != digests[0]):
            (first, table), *others = self.gather_by_rank(facts, name).items()
            for odd, other in others:
                if difference := first_difference(table, other):
                    raise MismatchError(
                        f"{operation} on rank {self.rank}: "
                        f"on rank {first} {difference[0]}, but on rank {odd} {difference[1]}"
                    )

    def lowest_rank(self, name: str | None = None) -> int:
        """Collective. The lowest rank that takes part."""
        return min(self.gather_by_rank(None, name))
