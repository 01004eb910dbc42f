"""The results of the collectives that a program makes outside `bf.steps`, kept for newcomers.

A newcomer runs the same lines long after the members have. It cannot make those calls with them,
so it gets the results that one of them got. A call is known by its line in the program. Ranks
may make one call in the two branches of an `if`, so failing that, a line nearby will do.
"""

import os
import pickle
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from bluefog._caller import place

#: The most bytes in a journal, and in one result.
CAPACITY, LARGEST = 4 << 20, 1 << 20

#: How many lines apart those branches may be.
_NEARBY = 10


class Call(NamedTuple):
    operation: str
    file: str
    line: int
    #: How often that line has made it before.
    number: int

    def is_near(self, other: "Call") -> bool:
        return self[:2] == other[:2] and abs(self.line - other.line) <= _NEARBY


class Journal:
    def __init__(self) -> None:
        #: Pickled.
        self.results: dict[Call, bytes] = {}
        self._counts: Counter[tuple[str, str, int]] = Counter()
        self._replayed: set[Call] = set()
        self._used = 0

    @property
    def is_full(self) -> bool:
        return self._used >= CAPACITY

    def next_call(self, operation: str) -> Call:
        # Hosts may have the program in different folders.
        file, _, line = os.path.basename(place() or ":0").rpartition(":")
        key = operation, file, int(line)
        self._counts[key] += 1
        return Call(*key, self._counts[key] - 1)

    def record(self, call: Call, result: Any) -> Any:
        """Keep the result if there is room, and return it."""
        data = b""
        if getattr(result, "nbytes", 0) <= LARGEST:
            # A pickled tensor would hold the whole of its storage, and come back on the same GPU.
            is_tensor = hasattr(result, "detach") and hasattr(result, "nbytes")
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                data = pickle.dumps(result.detach().to("cpu", copy=True) if is_tensor else result)
        if 0 < len(data) <= LARGEST and not self.is_full:
            self.results[call] = data
        # Each call counts, so that a program that makes many soon stops paying for this.
        self._used += 1024 + len(self.results.get(call, b""))
        return result

    def adopt(self, results: dict[Call, bytes]) -> None:
        """Take a member's results."""
        self.results, self._used = results, sum(1024 + len(data) for data in results.values())

    def replay(self, call: Call) -> Any:
        unused = (it for it in self.results if it not in self._replayed)
        found = call if call in self.results else next(filter(call.is_near, unused), None)
        if found is None:
            raise RuntimeError(
                f"a newcomer cannot make the {call.operation} at {call.file}:{call.line}: the "
                "job's members have made no such call near that line, or its result is over "
                f"{LARGEST >> 20} MiB, or all results are over {CAPACITY >> 20} MiB; have each "
                "rank compute the value, or keep it in an object that you pass to bf.steps"
            )
        self._replayed.add(found)
        return pickle.loads(self.results[found])
