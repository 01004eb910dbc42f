"""Finds the state from which an optimizer may rebuild the weights, and so undo every mix.

Examples are a float32 master copy, and the second iterate of a schedule-free optimizer. torch's own
optimizers have none. A *column* is one kind of state: a tensor for each parameter, of its shape.
Every column that is not a known gradient statistic is mixed with the parameters. A column that is
close to them counts as a *copy*, and also gets the algorithm's other changes to them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from bluefog._gossip.gossip import Gossip
from bluefog.torch._step.parameter_set import parameters_of
from bluefog.torch._tensors.norms import length
from bluefog.torch._tensors.shards import local_value, shard_of

Column: TypeAlias = dict[Tensor, Tensor]

STATISTICS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "step"}
#: Ranks create state in different steps, so they compare their columns repeatedly: in the rounds
#: that are powers of 2, and at this interval.
_INTERVAL = 64


def is_from_torch(inner: Optimizer) -> bool:
    """Ours count too. The module of some, such as Muon, is `torch.optim` itself."""
    return f"{type(inner).__module__}.".startswith(("torch.optim.", "bluefog.torch."))


def _entries(
    place: str, value: Any, parameters: Sequence[Tensor], seen: set[int]
) -> Iterator[tuple[str, Any, Any]]:
    """Search `value` for per-parameter state. Yields (column name, parameter, entry) candidates."""
    if isinstance(value, Optimizer) and id(value) not in seen:
        seen.add(id(value))
        # A nested optimizer may step copies of the parameters.
        yield from _entries(place, [it["params"] for it in value.param_groups], parameters, seen)
        for name, member in vars(value).items():
            yield from _entries(f"{place}.{name}", member, parameters, seen)
        for group in value.param_groups:
            for name, member in group.items():
                yield from _entries(f"{place}.{name}", member, group["params"], seen)
    elif isinstance(value, Mapping):
        for key, entry in value.items():
            for name, member in entry.items() if isinstance(entry, dict) else [("", entry)]:
                yield f"{place}.{name}", key, member
    elif isinstance(value, list | tuple):
        # There may be a list for each group.
        flat = [it for each in value for it in (each if isinstance(each, list) else [each])]
        if len(flat) == len(parameters):
            yield from ((place, p, member) for p, member in zip(parameters, flat, strict=True))
    elif isinstance(value, Tensor) and value.shape == (
        sum(sizes := list(map(torch.numel, parameters))),
    ):
        parts = zip(parameters, value.split(sizes), strict=True)
        yield from ((place, p, part.view(p.shape)) for p, part in parts)


class InnerState:
    """The columns of one optimizer."""

    def __init__(self, gossip: Gossip, inner: Optimizer, mixes_all: bool) -> None:
        """Without `mixes_all`, only the copies are mixed."""
        self._gossip, self._inner, self._mixes_all = gossip, inner, mixes_all
        #: For each column that has been looked at, whether it is a copy of the parameters.
        self._is_copy: dict[str, bool] = {}
        #: The parameters as they were when the copies were last up to date. Only within a step.
        self._followed: Column = {}
        self._agreed: set[tuple[str, int]] | None = None

    def columns(self, parameters: Sequence[Tensor]) -> dict[str, Column]:
        """The columns, by name. A tensor that nested optimizers share is in only one column."""
        held, wanted = parameters_of(self._inner), set(parameters)
        attributes = ((f"p.{name}", p, it) for p in held for name, it in vars(p).items())
        columns: defaultdict[str, Column] = defaultdict(dict)
        taken = {shard_of(p).data_ptr() for p in (*held, *parameters)}
        for name, p, entry in (*_entries("", self._inner, held, set()), *attributes):
            p, entry = shard_of(p), local_value(entry)
            if (
                isinstance(p, Tensor)
                and p in wanted
                and type(entry) in (Tensor, torch.nn.Parameter)
                and entry.is_floating_point()
                and entry.layout is torch.strided
                and entry.shape == p.shape
                and name.rpartition(".")[2] not in STATISTICS
                and (entry.data_ptr() not in taken or not entry.numel())
            ):
                taken.add(entry.data_ptr())
                columns[name][p] = entry
        return dict(sorted(columns.items()))

    @property
    def has_copy(self) -> bool:
        return any(self._is_copy.values())

    def note_step(self, parameters: Sequence[Tensor]) -> None:
        """Classify new columns after the inner step, which has updated the copies itself."""
        self._followed = {}
        for name, column in self.columns(parameters).items():
            if name not in self._is_copy and 0 < (size := length(column)) < math.inf:
                distance = length(entry.to(p.device) - p for p, entry in column.items())
                self._is_copy[name] = distance < size / 2
        self.follow(parameters)

    def follow(self, parameters: Sequence[Tensor], mixed: Sequence[Tensor] = ()) -> None:
        """Add to the copies what has been added to the parameters since the last call in this step.
        Copies that are in `mixed` have been mixed themselves, and are skipped."""
        if not self.has_copy:
            return
        before, skipped = self._followed, set(map(Tensor.data_ptr, mixed))
        self._followed = {p: p.detach().clone() for p in parameters}
        for name, column in self.columns(list(before)).items():
            for p, copy in column.items() if self._is_copy.get(name) else ():
                if copy.data_ptr() not in skipped:
                    copy.add_(p.to(copy) - before[p].to(copy))

    @contextmanager
    def following(self, parameters: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
        """Wrap a whole step, so that the copies get its changes to the parameters."""
        self.follow(parameters())
        try:
            yield
        finally:
            self.follow(parameters())
            self._followed = {}

    def forget_agreement(self) -> None:
        self._agreed = None

    def shared(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The tensors to mix: those that all ranks have. Collective in some rounds."""
        gossip, round = self._gossip, self._gossip.round
        places = {shard_of(p): place for place, p in enumerate(parameters_of(self._inner))}
        own = {
            (name, places[p]): entry
            for name, column in self.columns(parameters).items()
            for p, entry in column.items()
        }
        if self._agreed is None or round.bit_count() == 1 or round % _INTERVAL == 0:
            keys = {key for key in own if self._mixes_all or self._is_copy.get(key[0])}
            others = gossip.group.allgather_object(keys, f"{gossip.name}.state")
            self._agreed = keys.intersection(*others)
        return [own[key] for key in sorted(self._agreed) if key in own]
