"""The trace files that `BLUEFOG_TIMELINE` asks for."""

import os

from bluefog import _native

#: By path, so that `init` after `shutdown` adds to the same trace.
opened: dict[str, _native.Timeline] = {}


def open_timeline(prefix: str, rank: int, size: int) -> _native.Timeline:
    path = os.path.abspath(f"{prefix}{rank}.json")
    if path not in opened or not os.path.exists(path):
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # Open MPI gives each job a namespace of its own.
            job = ascii(os.environ.get("PMIX_NAMESPACE", ""))[1:-1]
            opened[path] = _native.Timeline(path, rank, size, job)
        except OSError as error:
            raise OSError(f"BLUEFOG_TIMELINE: cannot write {path}: {error}") from None
    return opened[path]
