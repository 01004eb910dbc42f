"""Every BLUEFOG_ environment variable. They are read at `init`; docs/settings.md describes them."""

import difflib
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar
from urllib.parse import urlsplit

from bluefog._caller import warn

T = TypeVar("T")

PREFIX = "BLUEFOG_"
#: A shorter silence would evict ranks that only wait for a core.
LEAST_EVICTION = 2
_TRUE, _FALSE = ("1", "true", "yes", "on", "t", "y"), ("0", "false", "no", "off", "f", "n")
_LEVELS = {name: name for name in ("trace", "debug", "info", "warn", "error")}


def _choice(choices: Mapping[str, T]) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if (word := text.strip().lower()) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[word]

    return parse


def _whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"a whole number {bounds}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds or math.inf
    raise ValueError("a number of seconds, or 0 for no limit")


def _eviction_seconds(text: str) -> float:
    with suppress(ValueError):
        if LEAST_EVICTION <= (seconds := float(text)) <= 86400:
            return seconds
    raise ValueError(f"a number of seconds from {LEAST_EVICTION} to 86400")


def as_addresses(text: str) -> tuple[tuple[str, int], ...]:
    """The hosts and ports in a text such as "gpu1:7000,[::1]:7000"."""
    with suppress(ValueError):
        parts = [urlsplit(f"//{part.strip()}") for part in text.split(",")]
        if all(part.hostname and part.port for part in parts):
            return tuple((part.hostname or "", part.port or 0) for part in parts)
    raise ValueError("HOST:PORT, or several with commas between them")


_flag = _choice(dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False))


def _variable(default: T, parse: Callable[[str], T]) -> T:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """The field `log_level` is the variable `BLUEFOG_LOG_LEVEL`. An empty value means unset."""

    transport: str = _variable("auto", _choice({name: name for name in ("auto", "mpi", "tcp")}))
    secret: str = field(default="", repr=False, metadata={"parse": str.strip})
    #: Read before `init`: by builds, `bfrun` and `import`.
    mpi_prefix: str = _variable("", str)
    #: `bfrun` sets these two.
    launcher_address: str = _variable("", str)
    restarts: int = _variable(0, _whole_number(0))
    #: bfrun has flags for these four.
    min_np: int | None = _variable(None, _whole_number(1, 65535))
    max_np: int | None = _variable(None, _whole_number(1, 65535))
    port: int | None = _variable(None, _whole_number(1, 65535))
    join: tuple[tuple[str, int], ...] = _variable((), as_addresses)
    eviction_timeout: float | None = _variable(None, _eviction_seconds)
    nodes_per_machine: int | None = _variable(None, _whole_number(1))
    fusion_threshold: int = _variable(16 << 20, _whole_number(0))
    overlap: str = _variable("auto", _choice({name: name for name in ("auto", "always", "never")}))
    #: After a restart, `out/trace` becomes `out/restart1/trace`, where `bfrun report` looks.
    timeline: str = _variable("", str)
    log_level: str = _variable("warn", _choice(_LEVELS | {"warning": "warn", "fatal": "off"}))
    log_hide_time: bool = _variable(False, _flag)
    timeout: float = _variable(1800.0, _seconds)
    nccl_library: str = _variable("", str)
    ops_on_cpu: bool = _variable(False, _flag)
    allreduce_by_mpi: bool = _variable(False, _flag)
    allgather_by_mpi: bool = _variable(False, _flag)
    broadcast_by_mpi: bool = _variable(False, _flag)
    neighbor_allreduce_by_mpi: bool = _variable(False, _flag)
    neighbor_allgather_by_mpi: bool = _variable(False, _flag)

    def eviction(self) -> float:
        """After how many seconds of silence a job that may lose ranks goes on without one."""
        return self.eviction_timeout or min(10, max(self.timeout, LEAST_EVICTION))

    def operations_by_host(self) -> list[str]:
        """The operations that send CUDA tensors through host memory rather than by NCCL."""
        choices = {
            "allreduce": self.allreduce_by_mpi,
            "allgather": self.allgather_by_mpi,
            "broadcast": self.broadcast_by_mpi,
            "neighbor_allreduce": self.neighbor_allreduce_by_mpi,
            "hierarchical_neighbor_allreduce": self.neighbor_allreduce_by_mpi,
            "neighbor_swap": self.neighbor_allreduce_by_mpi,
            "neighbor_allgather": self.neighbor_allgather_by_mpi,
        }
        return [name for name, by_mpi in choices.items() if by_mpi or self.ops_on_cpu]


#: Bluefog's tuning knobs, which have nothing to tune here.
IGNORED = (
    "CYCLE_TIME",
    "MPI_THREAD_LEVEL",
    "WIN_ON_GPU",
    "MAX_WIN_SENT_LENGTH",
    "NUM_FINALIZER_THREADS",
)
#: What bfrun passes to its ranks, and an evicted rank to its next run.
INTERNAL = ("CONTROL", "REJOIN")


def read_settings(environment: Mapping[str, str]) -> Settings:
    """Parse the variables; a bad value raises `ValueError`, and an unknown name warns."""
    declared = {entry.name.upper(): entry for entry in fields(Settings)}
    values: dict[str, Any] = {}
    for variable, text in environment.items():
        name = variable.removeprefix(PREFIX)
        if name == variable or name in IGNORED or name in INTERNAL:
            continue
        if name not in declared:
            guesses = difflib.get_close_matches(name.upper(), [*declared, *IGNORED], n=1)
            hint = "".join(f"; did you mean {PREFIX}{guess}?" for guess in guesses)
            warn(f"{variable} is not a setting of bluefog{hint}")
        elif text.strip():
            try:
                values[declared[name].name] = declared[name].metadata["parse"](text)
            except ValueError as expected:
                raise ValueError(f"{variable} is {text!r}, but must be {expected}") from None
    if "timeline" in values and values.get("restarts"):
        folder, stem = os.path.split(values["timeline"])
        values["timeline"] = os.path.join(folder, f"restart{values['restarts']}", stem)
    return Settings(**values)
