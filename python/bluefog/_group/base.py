"""The state of a group: who is in it, and what the program has chosen for it."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol, SupportsFloat, TypeAlias
from weakref import WeakValueDictionary

from bluefog import _native
from bluefog._group.neighbourhood import Neighbourhood, Side, WeightMap
from bluefog._group.window import Window
from bluefog._process.settings import Settings
from bluefog.topology._family import Family
from bluefog.topology.classic import ExponentialGraph

NOT_INITIALIZED = "bluefog has not been initialized; call bf.init() first"

#: The sources and destinations of a call that is counted on each of its edges, as the program gave
#: them. None stands for a call that all ranks count.
CountedEdges: TypeAlias = tuple[object, object] | None


class Participant(Protocol):
    """Something that counts steps, such as an optimizer, and that `join` brings back in step."""

    def position(self) -> Any:
        """How far it has come on this rank, as a picklable value."""

    def resync(self, positions: dict[int, Any], objects: Iterable[object]) -> Mapping[int, int]:
        """Collective, at the end of `join`. Catch up with the rank that has come furthest.

        `objects` are those that the program has passed to `join`, which copies them afterwards.
        Returns how many passes each rank had made.
        """

    def restart(self) -> None:
        """Go back to the start of the schedule, as all ranks do after an abort."""


class GroupState:
    """The base of `Group`. It lasts as long as its process, and works from `open` to `close`."""

    #: For a subgroup, the group of all ranks.
    parent: "GroupState | None" = None
    #: For a subgroup, its ranks in the job, and a number that tells it from others of those ranks.
    key: tuple[tuple[int, ...], int] = (), 0

    def __init__(self, job: _native.Job) -> None:
        self.job, self.rank, self.size = job, job.rank, len(job.hosts)
        #: Whether the group goes on after the loss of a rank.
        self.survives = job.survives
        #: None unless its ranks agree on the members by a log, as they do in any real such job.
        self.members = job.members
        self.subgroups: list[Any] = []
        #: Whether it takes newcomers.
        self.may_grow = self.members is not None and self.members.is_open
        #: Inside `bf.steps`, the names of the optimizers that it was given.
        self.loop_optimizers: set[str] | None = None
        self.is_open = False
        #: By a name from `new_name`.
        self.participants: WeakValueDictionary[str, Participant] = WeakValueDictionary()
        self.windows: dict[str, Window] = {}
        #: Windows left open at `close`. Slower ranks may still use them, until the next `open`.
        self._lingering: list[Window] = []
        #: How often the job has resumed after an abort, and the `new_name` calls in each such span.
        self.generation = 0
        self._names: Counter[int] = Counter()

    def __repr__(self) -> str:
        return f"<Group of ranks {self.ranks}>"

    @property
    def ranks(self) -> list[int]:
        """The ranks in the job of the group's ranks 0, 1, and so on."""
        return list(self.key[0] or range(self.size))

    def open(self, settings: Settings, timeline: _native.Timeline | None) -> None:
        """Start with the default choices."""
        self.settings, self.timeline = settings, timeline
        #: Who is in the group. It changes only in `update_view`.
        self.view: _native.MembershipView = (
            self.parent.view.among(self.ranks) if self.parent else self.job.adopt_view()
        )
        self.on_loss: list[Callable[[list[int]], object]] = []
        self._locate_ranks()
        self.topology = self.default_topology()
        #: Whether the program has given a topology of its own.
        self.chose_topology = False
        self.machine_topology: Neighbourhood | None = None
        #: Whether dynamic calls are counted on each edge, so that other ranks need not make them.
        self.per_edge = False
        self.push_sum = _native.PushSum.OFF
        #: The program's unfinished activities in the timeline, by tensor name.
        self.activities: dict[str, list[_native.Span]] = {}
        #: The latest result of `bf.consensus_distance`.
        self.consensus_distance: float | None = None
        while self._lingering:
            self._lingering.pop().native.close()
        self.is_open = True

    def _locate_ranks(self) -> None:
        self.size, hosts = self.view.size, self.job.hosts
        if per_machine := self.settings.nodes_per_machine:
            hosts = [rank // per_machine for rank in self.ranks]
        self.machines = _native.Machines(hosts)
        self.machine, self.local_ranks = self.machines.locate(self.rank) or (0, [])

    def close(self) -> None:
        self.job.next_epoch()
        for group in self, *self.subgroups:
            self._lingering += group.windows.values()
            group.windows, group.on_loss, group.subgroups, group.is_open = {}, [], [], False
        if self.timeline:
            self.timeline.end(has_failed=False)

    def check_open(self) -> None:
        if not self.is_open:
            raise ValueError(NOT_INITIALIZED)

    def resume(self, notes: list[str]) -> None:
        """Go on after the aborts with these notes, unless another abort has come.

        This resets everything in which the ranks may have got out of step.
        """
        if (generation := self.job.resume(notes)) is None:
            return
        for group in self, *self.subgroups:
            group.generation = generation
            for window in group.windows.values():
                window.held = Counter()
            for participant in list(group.participants.values()):
                participant.restart()

    def new_name(self, stem: str) -> str:
        """A numbered name that is the same on all ranks. The numbers start again after an abort,
        since a failed notebook cell may have used one on only some ranks."""
        number = self._names[self.generation]
        self._names[self.generation] += 1
        return f"{stem}{number}" + f"g{self.generation}" * bool(self.generation)

    def update_view(self) -> None:
        """Act on the changes that the engine has heard of. Call this only between operations."""
        if not (self.survives and self.job.has_new_view()):
            return
        if self.parent:
            return self.parent.update_view()
        view, groups = self.job.adopt_view(), [self, *self.subgroups]
        earlier = [group.view.members for group in groups]
        for group in groups:
            group.adopt(view.among(group.ranks) if group.parent else view)
        for group, members in zip(groups, earlier, strict=True):
            for callback in group.on_loss if group is self or members != group.view.members else ():
                callback(group.view.members)

    def adopt(self, view: _native.MembershipView) -> None:
        self.view = view
        self._locate_ranks()
        of_windows = (window.topology for window in self.windows.values())
        for topology in filter(None, {self.topology, self.machine_topology, *of_windows}):
            self.over_survivors(topology)

    def default_topology(self, weighted: bool = False) -> Neighbourhood:
        graph = _native.Graph.exponential(self.size, 2)
        topology = Neighbourhood(graph, self.rank, "rank", weighted)
        topology.family = Family("ExponentialGraph(n, 2)", ExponentialGraph)
        return self.over_survivors(topology)

    def over_survivors(self, topology: Neighbourhood) -> Neighbourhood:
        """Rebuild a graph for the present size, without the lost ranks, or without the machines
        that have lost all theirs."""
        if topology.noun == "rank":
            topology.resize(self.size, self.rank)
        else:
            topology.resize(self.machines.count, self.machine)
        lost = self.view.lost if topology.noun == "rank" else self.lost_machines()
        topology.leave_out([node for node in lost if node < topology.count])
        return topology

    def lost_machines(self) -> list[int]:
        """Those that have lost all their ranks."""
        lost = set(self.view.lost)
        places = filter(None, map(self.machines.locate, lost))
        return sorted({machine for machine, ranks in places if lost.issuperset(ranks)})

    def machine_weights(
        self, self_weight: SupportsFloat | None, src: WeightMap | None, dst: Side | None
    ) -> _native.Weights:
        """The edges of one hierarchical call. Only a dynamic one needs no machine topology."""
        if machines := self.machine_topology:
            if machines.count != self.machines.count:
                raise RuntimeError(
                    f"the job has {self.machines.count} machines by now, but the graph between "
                    f"them has {machines.count}; use one that can be resized, such as RingGraph"
                )
            return machines.weights(self_weight, src, dst)
        if dst is None:
            raise RuntimeError(
                "there is no graph between machines; call set_machine_topology, or pass "
                "self_weight, src_machine_weights and dst_machine_weights"
            )
        edgeless = _native.Graph.from_shifts(self.machines.count, [(0, 1.0)])
        return Neighbourhood(edgeless, self.machine, "machine", False).weights(
            self_weight, src, dst
        )

    def window_on(self, address: int, length: int) -> str | None:
        """The name of a window through which a neighbour may read this memory."""
        if self.parent:
            return self.parent.window_on(address, length)
        groups = self, *self.subgroups
        windows = *self._lingering, *(it for group in groups for it in group.windows.values())
        return next((it.name for it in windows if it.view.overlaps(address, length)), None)

    def reject(self, reason: str, name: object, edges: CountedEdges = None) -> None:
        """Take the place of a call that cannot be made, and tell its peers why.

        A call must count even if its arguments are bad, or the next one would not match the peers'.
        """
        if name is None or isinstance(name, str):
            self.job.reject(reason, name, edges and (self._ranks(edges[0]), self._ranks(edges[1])))

    def _ranks(self, side: Any) -> list[int]:
        """The valid ranks in an argument that may hold anything."""
        ranks = []
        with suppress(TypeError):
            for value in side:
                with suppress(TypeError):
                    ranks.append(operator.index(value))
        return [rank for rank in ranks if 0 <= rank < self.size]

    @contextmanager
    def preparing(self, name: str | None = None) -> Iterator[None]:
        """If the block raises, send the error to the peers in place of the call named `name`."""
        try:
            yield
        except Exception as error:
            self.reject(f"{type(error).__name__}: {error}", name)
            raise
