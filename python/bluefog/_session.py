"""The state between `init` and `shutdown`."""

import os
from collections import Counter
from collections.abc import Callable
from typing import SupportsFloat

from bluefog import _exit, _native
from bluefog._foreign_launchers import refuse_foreign_launcher, refuse_torch_spawn
from bluefog._neighbourhood import Neighbourhood, Side, WeightMap
from bluefog._rank_lock import is_spawned_child_starting, lock_rank
from bluefog._settings import Settings, read_settings
from bluefog._window import Window


class Session:
    """This rank's place in the job, and the choices that its program has made."""

    def __init__(self, settings: Settings) -> None:
        _native.set_logging(settings.log_level, not settings.log_hide_time)
        self.settings = settings
        #: Then `init` came too early to see what the child was spawned for.
        self.began_in_spawning = is_spawned_child_starting()
        self.job = join(settings)
        self.job.set_gpu_settings(
            settings.nccl_library or None, settings.operations_by_host(), settings.timeout
        )
        self.job.set_timeout(settings.timeout)
        self.survives = self.job.survives
        #: The lost ranks that the graphs leave out, and whom to tell of more.
        self.lost = self.job.adopt_view().lost
        self.on_loss: list[Callable[[list[int]], object]] = []
        self.rank, hosts = self.job.rank, self.job.hosts
        self.size = len(hosts)
        if per_machine := settings.nodes_per_machine:
            hosts = [rank // per_machine for rank in range(self.size)]
        self.machines = _native.Machines(hosts)
        self.machine, self.local_ranks = self.machines.locate(self.rank) or (0, [])
        self.topology = self.default_topology()
        #: Whether the program has given a topology of its own.
        self.chose_topology = False
        self.machine_topology: Neighbourhood | None = None
        #: Whether dynamic calls are counted per edge.
        self.per_edge = False
        self.windows: dict[str, Window] = {}
        self.push_sum = _native.PushSum.OFF
        prefix = settings.timeline
        self.timeline = _timeline(prefix, self.rank, self.size) if prefix else None
        self.job.set_timeline(self.timeline)
        #: The program's unfinished activities, by tensor name.
        self.activities: dict[str, list[_native.Span]] = {}
        #: The latest that the program has asked for.
        self.consensus_distance: float | None = None

    def note_consensus_distance(self, distance: float) -> None:
        self.consensus_distance = distance
        if self.timeline:
            self.timeline.note_consensus_distance(distance)

    def default_topology(self, weighted: bool = False) -> Neighbourhood:
        graph = _native.Graph.exponential(self.size, 2)
        return self.over_survivors(Neighbourhood(graph, self.rank, "rank", weighted))

    def alive_ranks(self) -> list[int]:
        return sorted(set(range(self.size)).difference(self.lost))

    def over_survivors(self, topology: Neighbourhood) -> Neighbourhood:
        """Rebuild a graph without the lost ranks, or the machines that have no other."""
        lost = self.lost
        if topology.noun == "machine":
            places = filter(None, map(self.machines.locate, lost))
            lost = sorted({machine for machine, ranks in places if set(ranks) <= set(self.lost)})
        topology.leave_out(lost)
        return topology

    def take_losses(self) -> None:
        """Act on the losses that have been announced. Only between calls do the graphs change."""
        if len(lost := self.job.adopt_view().lost) == len(self.lost):
            return
        self.lost = lost
        of_windows = (window.topology for window in self.windows.values())
        for topology in filter(None, {self.topology, self.machine_topology, *of_windows}):
            self.over_survivors(topology)
        for callback in self.on_loss:
            callback(self.alive_ranks())

    def machine_weights(
        self, self_weight: SupportsFloat | None, src: WeightMap | None, dst: Side | None
    ) -> _native.Weights:
        """The edges of one hierarchical call. Only a dynamic one needs no machine topology."""
        if machines := self.machine_topology:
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


_job: _native.Job | None = None
_session: Session | None = None
#: The windows left at `shutdown`. They are served until exit or `init`, for slower ranks.
_lingering: list[Window] = []
#: How often the job has resumed after an abort, and what to call each time.
generation = 0
on_resuming: list[Callable[[], None]] = []
#: By path, so that `init` after `shutdown` adds to a trace.
_timelines: dict[str, _native.Timeline] = {}


def _timeline(prefix: str, rank: int, size: int) -> _native.Timeline:
    path = os.path.abspath(f"{prefix}{rank}.json")
    if path not in _timelines or not os.path.exists(path):
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # Open MPI gives each job a namespace of its own.
            job = ascii(os.environ.get("PMIX_NAMESPACE", ""))[1:-1]
            _timelines[path] = _native.Timeline(path, rank, size, job)
        except OSError as error:
            raise OSError(f"BLUEFOG_TIMELINE: cannot write {path}: {error}") from None
    return _timelines[path]


def join(settings: Settings) -> _native.Job:
    """MPI starts once in a process, so the job outlives `shutdown`."""
    global _job
    if _job is None:
        refuse_foreign_launcher(os.environ)
        lock_rank(os.environ)
        _job = _native.Job(force_mpi=settings.transport == "mpi", timeout=settings.timeout)
        _exit.register(_job, _timelines.values())
    refuse_foreign_launcher(os.environ, len(_job.hosts))
    return _job


def begin() -> Session:
    """The current session, or a new one."""
    global _session
    if _session is None:
        _session = Session(read_settings(os.environ))
        while _lingering:
            _lingering.pop().native.close()
    return _session


def resume(notes: list[str]) -> None:
    """Go on after the aborts with these notes, unless another has come.

    This forgets all in which the ranks may have got out of step.
    """
    global generation
    assert _job
    if (resumed := _job.resume(notes)) is None:
        return
    generation = resumed
    for window in _session.windows.values() if _session else ():
        window.held = Counter()
    for action in on_resuming:
        action()


def served_windows() -> list[Window]:
    """Those whose memory a neighbour may read at any moment."""
    return [*_lingering, *(_session.windows.values() if _session else ())]


def take_losses() -> None:
    """For the end of a call. See `Session.take_losses`."""
    if _session and _session.survives:
        _session.take_losses()


def end_step() -> None:
    """For the end of an optimizer's step."""
    if _session and _session.survives:
        _session.job.count_step()
        _session.take_losses()


def is_active() -> bool:
    return _session is not None


def current() -> Session:
    if _session is None:
        raise ValueError("bluefog has not been initialized; call bf.init() first")
    if _session.began_in_spawning:
        refuse_torch_spawn()
    return _session


def end() -> None:
    global _session
    if _session is not None:
        _session.job.next_epoch()
        _lingering.extend(_session.windows.values())
        if _session.timeline:
            _session.timeline.end(has_failed=False)
        _session = None
