"""Converts the arguments of `GossipOptimizer`, and checks that they are compatible."""

from copy import copy
from dataclasses import is_dataclass
from functools import partial
from itertools import takewhile
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, SGD, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bluefog._arguments import as_count, by_name
from bluefog._gossip.needs import STRICT, Drift, Needs, check_needs
from bluefog._gossip.routing import Routing
from bluefog.topology import Schedule, symmetric_exponential
from bluefog.topology._family import Family, set_family
from bluefog.torch._tensors.shards import describe_shards, place_of
from bluefog.torch.algorithms import ALGORITHMS, AdaptThenCombine, Algorithm
from bluefog.torch.compression import COMPRESSIONS, Compression, as_compression

#: The algorithm objects that an optimizer already uses. They hold state, so cannot be shared.
taken = WeakIdKeyDictionary()


def _as_algorithm(algorithm: str | Algorithm) -> Algorithm:
    if isinstance(algorithm, str):
        return by_name("algorithm", algorithm, ALGORITHMS)
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be a name or an Algorithm, not {algorithm!r}")
    name = type(algorithm).__name__
    if algorithm in taken:
        raise ValueError(f"this {name} serves another optimizer; make a new one")
    # A built-in algorithm's `on_change` knows nothing of its subclasses' methods.
    for owner in takewhile(lambda it: "on_change" not in vars(it), type(algorithm).__mro__):
        for hook in sorted(vars(owner).keys() & {"after_join", "forget_step", "restart"}):
            raise TypeError(f"nothing calls {name}.{hook}; call it from on_change(step, change)")
    return algorithm


def _corrects_drift(algorithm: Algorithm, inner: Optimizer, choice: bool | None) -> bool:
    """Whether the gradients get drift correction. Refuses an optimizer that cannot do without."""
    if choice is not None and not isinstance(choice, bool):
        raise TypeError(f"drift_correction must be True, False or None, not {choice!r}")
    is_wanted = not isinstance(inner, SGD | ASGD) if choice is None else choice
    match algorithm.drift:
        case Drift.IMPOSSIBLE if is_wanted:
            raise ValueError(
                f"{type(algorithm).__name__} has no drift correction, without which "
                f"{type(inner).__name__} finds a wrong optimum if the ranks' data differ; use "
                "SGD or the default algorithm, or on shuffled data pass drift_correction=False"
            )
        case Drift.IF_ADAPTIVE:
            return is_wanted
    return algorithm.drift is Drift.ALWAYS if choice is None else choice


def _settings(choice: object) -> str:
    """Those of a dataclass that are plain values, or those that plain gossip was given."""
    names = ["overlap", "max_wait"] if isinstance(choice, AdaptThenCombine) else []
    names = list(vars(choice)) if is_dataclass(choice) else names
    values = ((name, vars(choice).get(name)) for name in names if name[0] != "_")
    return ", ".join(f"{name}={it}" for name, it in values if isinstance(it, int | float | str))


def _described(choice: object) -> str:
    return "None" if choice is None else f"{type(choice).__name__}({_settings(choice)})"


def _default_schedule(algorithm: Algorithm, needs: Needs, size: int) -> Schedule:
    schedule = algorithm.default_topology(size)
    if Needs.STATIC in needs and not schedule.is_static:
        schedule = symmetric_exponential(size)
    # An algorithm's default may be of another family at another size.
    set_family(schedule, Family("the default", partial(_default_schedule, algorithm, needs)))
    return schedule


def _form(parameter: Tensor) -> str:
    form = "lazy" if is_lazy(parameter) else f"{parameter.dtype} of shape {list(parameter.shape)}"
    return form + " and frozen" * (not parameter.requires_grad)


class Choices:
    """The arguments of `GossipOptimizer`, converted. See there.

    Without `is_checked`, as in Bluefog's wrappers, each rank builds its optimizer alone, and any
    topology is taken.
    """

    def __init__(
        self,
        inner: Optimizer,
        algorithm: str | Algorithm,
        compression: str | torch.dtype | Compression | None,
        passes: SupportsIndex,
        drift_correction: bool | None,
        broadcast: bool,
        is_checked: bool,
    ) -> None:
        self.algorithm, self.compression = _as_algorithm(algorithm), as_compression(compression)
        passes = as_count("num_steps_per_communication", passes)
        #: How many passes lead to an exchange.
        self.period = passes * self.algorithm.inner_steps
        self.counts_backward = passes > 1 or self.algorithm.overrides("after_backward")
        self.corrects_drift = _corrects_drift(self.algorithm, inner, drift_correction)
        self.broadcast, self.is_checked = bool(broadcast), is_checked
        #: Saved with the algorithm's state, so that another algorithm does not load that state.
        self.method, self._needs = type(self.algorithm).__name__, self.algorithm.needs
        if self.compression:
            self._needs |= self.compression.needs
            self.method += f" with {self.compression.method}" if self.compression.method else ""

    def default_topology(self, size: int, given: object) -> Schedule | None:
        """None stands for the static graph. Refuses a `given` topology that would be ignored."""
        if given is not None and not self.algorithm.uses_topology:
            raise ValueError(
                f"{type(self.algorithm).__name__} takes the mean over all ranks, and would ignore "
                "the topology; leave that out, or use an algorithm on a graph, such as 'noloco'"
            )
        if not self.is_checked:
            return None
        # A window outlives its optimizer and keeps its graph, so that must not hold the algorithm.
        return _default_schedule(copy(self.algorithm), self._needs, size)

    def suits_hierarchy(self) -> bool:
        """Whether the default topology may be a hierarchical one."""
        algorithm = self.algorithm
        # A program's subclass may do more than its base, so it must say so itself.
        only_mixes = algorithm.only_mixes and "only_mixes" in vars(type(algorithm))
        return only_mixes and not (algorithm.overrides("default_topology") or self.compression)

    def facts(self) -> list[str]:
        return [
            f"the algorithm is {_described(self.algorithm)}",
            f"the compression is {_described(self.compression)}",
            f"an exchange follows {self.period} passes",
            f"drift correction is {'on' if self.corrects_drift else 'off'}",
            f"broadcast is {self.broadcast}",
        ]

    def check(self, routing: Routing, parameters: list[Tensor]) -> list[str]:
        """Refuse what does not go together. Returns the facts that all ranks must share."""
        algorithm, compression = self.algorithm, self.compression
        if compression and not isinstance(compression, algorithm.compressions):
            fitting = [
                n for n, new in COMPRESSIONS.items() if isinstance(new(), algorithm.compressions)
            ]
            who, way_out = type(algorithm).__name__, "the default algorithm"
            if "compressions" in vars(algorithm):
                who, way_out = _described(algorithm), f"leave out {_settings(algorithm)}"
            raise ValueError(
                f"{who} does not work with {type(compression).__name__}; use "
                f"compression={' or '.join(map(repr, fitting)) or None}, or {way_out}"
            )
        if compression or not algorithm.only_mixes:
            routing.refuse_hierarchy(type(compression or algorithm).__name__)
        facts = self.facts()
        if self._needs:
            check_needs(self.method, self._needs, routing, self.corrects_drift)
            facts.append(f"the topology has digest {routing.digest()}")
        if self._needs & STRICT:
            routing.fix_topology()
        facts.append(f"the rank holds {describe_shards(map(place_of, parameters))}")
        return facts + [f"parameter {index} is {_form(p)}" for index, p in enumerate(parameters)]
