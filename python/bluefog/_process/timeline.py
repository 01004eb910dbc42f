"""The trace files that `BLUEFOG_TIMELINE` asks for."""

import os

from bluefog import _native

#: By path, so that `init` after `shutdown` adds to the same trace.
opened: dict[str, _native.Timeline] = {}


def open_timeline(prefix: str, job: _native.Job, size: int) -> _native.Timeline:
    # Open MPI gives each job a namespace of its own.
    name, suffix = ascii(os.environ.get("PMIX_NAMESPACE", ""))[1:-1], ""
    if members := job.members:
        # A newcomer must not overwrite the trace of a process that had its rank.
        name, suffix = members.job_name, f".{members.incarnation >> 32:08x}" * members.is_newcomer
    path = os.path.abspath(f"{prefix}{job.rank}{suffix}.json")
    if path not in opened or not os.path.exists(path):
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            opened[path] = _native.Timeline(path, job.rank, size, name)
        except OSError as error:
            raise OSError(f"BLUEFOG_TIMELINE: cannot write {path}: {error}") from None
    return opened[path]
