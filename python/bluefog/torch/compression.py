"""The compressions for `GossipOptimizer(compression=...)`. Each keeps the mean over ranks.

In the equations x is a rank's parameters, W the round's weights, and Q the compressor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from bluefog._arguments import as_count, as_number, by_name
from bluefog._gossip.needs import Needs
from bluefog._native import Codec
from bluefog.topology import Schedule
from bluefog.torch._step.choco import ChocoMix
from bluefog.torch._step.overlap import OverlappedMix
from bluefog.torch._step.step import Combiner

__all__ = [
    "COMPRESSIONS",
    "BFloat16",
    "Cast",
    "Choco",
    "Compression",
    "Float16",
    "Int8",
    "Sign",
    "TopK",
]


class Compression(ABC):
    """A compression's settings. It holds no state, so one object can serve several optimizers."""

    #: The conditions that the topology must meet, beside the algorithm's.
    needs: ClassVar[Needs] = Needs.NOTHING
    #: If it keeps state: the name under which that is saved, and which only it can load.
    method: ClassVar[str | None] = None

    @abstractmethod
    def codec(self) -> Codec:
        """The compressor Q."""

    @abstractmethod
    def combiner(self, topology: Schedule) -> Callable[[], Combiner]:
        """Returns a factory for the object that carries out `Step.combine` on this topology."""


class Cast(Compression):
    """x <- x + sum_j W[i, j] (Q(x_j) - Q(x)), on any graph.

    A rank's own x is never rounded, so updates below Q's precision add up until they show.
    """

    def combiner(self, topology: Schedule) -> Callable[[], Combiner]:
        return partial(OverlappedMix, self.codec())


@dataclass
class BFloat16(Cast):
    """Two bytes a number, with 8 bits of precision and the range of float32."""

    def codec(self) -> Codec:
        return Codec.bfloat16()


@dataclass
class Float16(Cast):
    """Two bytes a number, with 11 bits of precision. Anything beyond 65,504 is sent as that."""

    def codec(self) -> Codec:
        return Codec.float16()


class Choco(Compression):
    """CHOCO gossip, arXiv 1902.00340, on a static symmetric graph.

    Each rank has a public copy h of x. It sends Q(x - h) and adds that to h, so what Q leaves out
    is sent later. Then x <- x + step_size * sum_j W[i, j] (h_j - h).

    A default `step_size` is shortened to suit the graph. One that you give is used as it is.
    """

    needs = Needs.STATIC | Needs.SYMMETRIC | Needs.DOUBLY_STOCHASTIC
    method = "CHOCO"

    step_size: float
    _is_default = False

    def combiner(self, topology: Schedule) -> Callable[[], Combiner]:
        return partial(ChocoMix, self.codec(), self.step_on(topology))

    def _choose_step(self, given: float | None, default: float) -> None:
        self._is_default = given is None
        self.step_size = as_number("step_size", default if given is None else given, "(0, 1]")

    def step_on(self, graph: Schedule) -> float:
        """The step size on this graph. A default is reduced if a mix makes ranks overshoot one
        another, since CHOCO then diverges on tensors with a few very large numbers."""
        return self.step_size / _overshoot(graph) if self._is_default else self.step_size


def _overshoot(graph: Schedule) -> float:
    """1 minus the lowest eigenvalue of W, and at least 1: how far a mix can overshoot."""
    return max(1.0, round(1 - float(np.linalg.eigvalsh(graph.matrix())[0]), 9))


@dataclass
class Int8(Choco):
    """A byte a number: QSGD, arXiv 1610.02132, with a norm for each 1,024 numbers."""

    levels: int
    step_size: float

    def __init__(self, levels: int = 127, step_size: float | None = None) -> None:
        self.levels = as_count("levels", levels, most=127)
        self._choose_step(step_size, max(self.levels / 127, 0.02))

    def codec(self) -> Codec:
        return Codec.quantized(self.levels)


@dataclass
class Sign(Choco):
    """A bit a number: its sign, times the mean magnitude of each 64 numbers."""

    step_size: float

    def __init__(self, step_size: float | None = None) -> None:
        self._choose_step(step_size, 0.9)

    def step_on(self, graph: Schedule) -> float:
        """Refuses a step size that is known to diverge."""
        if (step_size := super().step_on(graph)) * (overshoot := _overshoot(graph)) > 1:
            raise ValueError(
                f"Sign(step_size={step_size}) can diverge on this graph; leave step_size out, or "
                f"give one below {1 / overshoot:.3g}"
            )
        return step_size

    def codec(self) -> Codec:
        # With 1,024, ranks would take 16 times as long to agree.
        return Codec.sign(64)


@dataclass
class TopK(Choco):
    """The `fraction` of each tensor that is largest in magnitude, with its positions. It mixes
    slowly: if the ranks' data differ, `Sign` is better, and sends less."""

    fraction: float
    step_size: float

    def __init__(self, fraction: float = 0.1, step_size: float | None = None) -> None:
        self.fraction = as_number("fraction", fraction, "(0, 1]")
        self._choose_step(step_size, min(2 * self.fraction, 1))

    def codec(self) -> Codec:
        return Codec.top_k(self.fraction)


#: The names that `GossipOptimizer(compression=...)` takes, each with its class.
COMPRESSIONS: dict[str, Callable[[], Compression]] = {
    "bfloat16": BFloat16,
    "float16": Float16,
    "int8": Int8,
    "sign": Sign,
    "top_k": TopK,
}


def as_compression(given: str | torch.dtype | Compression | None) -> Compression | None:
    if given is None or isinstance(given, Compression):
        return given
    if not isinstance(given, str | torch.dtype):
        raise TypeError(f"compression must be a name, a Compression or None, not {given!r}")
    return by_name("compression", str(given).removeprefix("torch."), COMPRESSIONS)
