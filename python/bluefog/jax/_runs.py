"""The host's side of `gossip`: the exchanges of one optimizer state, on numpy arrays.

All that a checkpoint needs is in the Optax state, and comes with each call. A `Run` holds only what
lasts no longer than the job: the `Gossip`, and what the drift exchange knows of its peers.
"""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from bluefog._gossip.drift import DriftExchange
from bluefog._gossip.drift_arrays import Layout
from bluefog._gossip.epoch import place_in
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.hints import hinting
from bluefog._gossip.routing import Routing
from bluefog._group import Group
from bluefog._tensors.adapter import form_of
from bluefog._tensors.numpy import NUMPY, Array
from bluefog.errors import MismatchError
from bluefog.jax._host import wait_for_dispatched
from bluefog.jax._scaling import ScalingCheck

#: Begins the operations' names. Those are numbered by state and not by optimizer, since a program
#: may build its optimizer anew in each trace, and ranks may trace different numbers of times.
NAME = "optax"
_HINT = (
    "the ranks' states may be in different rounds, if some have dropped the result of an update or "
    "loaded another step's state; bf.join() brings them together"
)


class Position(NamedTuple):
    """How far an optimizer state has come. Each field is an int32."""

    #: The place in the schedule.
    round: Any
    #: See `Epoch`.
    epoch: Any
    #: A checksum of this rank, and of the ranks over which the corrections add up to zero.
    place: Any
    #: The key of its `Run`, or 0 before the first step.
    run: Any


class Settings(NamedTuple):
    """The arguments of `gossip`."""

    routing: Routing
    corrects_drift: bool
    checks_start: bool


class Run:
    """The steps that one optimizer state takes between two calls of `join`."""

    def __init__(self, group: Group, name: str, routing: Routing, paths: Iterable[str]) -> None:
        #: Those of the parameters that the ranks have agreed to mix.
        self.paths = frozenset(paths)
        self.scaling = ScalingCheck(group.rank)
        self._arrays: list[Array] = []
        self._gossip = Gossip(group, lambda: self._arrays, name=name, routing=routing)
        self._drift = DriftExchange(group, f"{name}.drift")

    def go_to(self, position: Position, routing: Routing) -> None:
        self._gossip.round, self._drift.epoch.number = position.round, position.epoch
        self._gossip.routing = routing

    def exchange_trackers(self, trackers: Sequence[Array]) -> tuple[list[Array], int, bool]:
        """Returns the change d of each tracker, the new epoch, and whether the corrections get d.

        If the epoch has changed, the corrections start again from zero.
        """
        reals = [NUMPY.dense(it, False).reshape(-1).view(it.real.dtype) for it in trackers]
        changes: dict[int, Array] = {}
        slabs = []
        for dtype in dict.fromkeys(it.dtype for it in reals):
            places = [place for place, it in enumerate(reals) if it.dtype == dtype]
            layout = Layout(reals[place].size for place in places)
            slabs.append(blocks := layout.zeros(dtype))
            NUMPY.copy(layout.parts(blocks.tracker), [reals[place] for place in places])
            changes.update(zip(places, layout.parts(blocks.change), strict=True))
        with hinting(_HINT):
            self._drift.run(self._gossip, slabs)
        # They began at zero, so they now hold d, or zero if the exchange has ended by a restart.
        is_added = any(blocks.correction.any() for blocks in slabs)
        shaped = [changes[i].view(it.dtype).reshape(it.shape) for i, it in enumerate(trackers)]
        return shaped, self._drift.epoch.number, is_added

    def mix(self, values: Sequence[Array]) -> list[Array]:
        group = self._gossip.group
        self._arrays = arrays = [NUMPY.empty_like(value, group.job) for value in values]
        NUMPY.copy(arrays, values)
        try:
            with hinting(_HINT):
                self._gossip.mix()
        finally:
            # JAX takes the arrays over, and the buckets would keep them alive.
            self._arrays = []
            self._gossip.rewind()
        if group.survives:
            group.job.count_step()
            group.update_view()
        self.scaling.after_step(arrays)
        return arrays


class Runs:
    """A group's runs. As a `Participant`, it ends them all at `join`."""

    def __init__(self) -> None:
        self._runs: dict[int, Run] = {}

    def __getitem__(self, key: int) -> Run:
        return self._runs[key]

    def resume(
        self, group: Group, settings: Settings, at: Position, params: Mapping[str, Array]
    ) -> Position:
        """Begin a step. Collective if the state is new, loaded, or from before a `join`."""
        if group.survives:
            group.check_may_step(NAME)
        place = _checksum(place_in(group))
        # Programs written for data parallelism give all ranks one rank's state.
        must_restart = bool(at.run) and at.place != place
        if at.run not in self._runs:
            at, name, is_uneven = _meet(group, settings, at, params, f"{NAME}{len(self._runs)}")
            self._runs[at.run] = Run(group, name, settings.routing, params)
            must_restart |= is_uneven
        elif changed := self._runs[at.run].paths ^ params.keys():
            # The engine compares only shapes, so it could mix one parameter with another.
            raise ValueError(
                f"bf.gossip on rank {group.rank}: params{min(changed)} has a gradient in only some "
                "steps; give it zeros rather than None, or call bf.join() on all ranks before "
                "they freeze or unfreeze it"
            )
        self._runs[at.run].scaling.before_step(params.values())
        at = at._replace(epoch=at.epoch + must_restart, place=place)
        self._runs[at.run].go_to(at, settings.routing)
        return at

    def position(self) -> None:
        # Here rather than in `resync`, which is left out unless all ranks have called `gossip`.
        wait_for_dispatched()
        self.restart()

    def resync(self, positions: dict[int, Any], objects: Iterable[object]) -> dict[int, int]:
        """The states are the program's values, so they catch up only in their next step."""
        return {}

    def restart(self) -> None:
        self._runs.clear()


_runs: WeakKeyDictionary[Group, Runs] = WeakKeyDictionary()


def runs_of(group: Group) -> Runs:
    if group not in _runs:
        _runs[group] = group.participants[NAME] = Runs()
    return _runs[group]


def _checksum(value: object) -> int:
    """A positive int32."""
    return zlib.crc32(repr(value).encode()) >> 1 or 1


def _meet(
    group: Group, settings: Settings, at: Position, params: Mapping[str, Array], name: str
) -> tuple[Position, str, bool]:
    """Collective. Check that the ranks agree, and go to the furthest one's round in a new run.

    Also returns the lowest rank's `name`, and whether the states come from different steps.
    """
    facts = [
        f"the topology has digest {settings.routing.digest()}",
        f"drift_correction is {settings.corrects_drift} and check_start {settings.checks_start}",
        *(f"params{path} is {form_of(array)}" for path, array in params.items()),
    ]
    group.agree("bf.gossip", facts, NAME)
    is_checked = settings.checks_start and not at.run
    sums = [zlib.crc32(it.tobytes()) for it in params.values()] if is_checked else []
    ranks = group.gather_by_rank((at, sums, (_checksum(os.urandom(8)), name)), NAME)
    positions = [position for position, _, _ in ranks.values()]
    (first, (_, first_sums, (key, name))), *others = ranks.items()
    if not any(position.run for position in positions):
        for rank, (_, theirs, _) in others:
            for path, one, other in zip(params, first_sums, theirs, strict=False):
                if one != other:
                    raise MismatchError(
                        f"bf.gossip on rank {group.rank}: ranks {first} and {rank} start from "
                        f"different values of params{path}; write params = bf.broadcast(params, 0) "
                        "before the first step, or pass check_start=False"
                    )
    is_uneven = len({(it.round, it.run) for it in positions}) > 1
    return at._replace(round=max(it.round for it in positions), run=key), name, is_uneven
