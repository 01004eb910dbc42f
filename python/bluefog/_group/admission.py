"""What members and newcomers tell one another, apart from the state of their training.

A newcomer has a rank from `init` on, but no other rank knows of it until it is *admitted*, at a
step of `bf.steps`. Before that it reads a member's *briefing*, and its operations reach nobody.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from bluefog import _native
from bluefog._group.calls import Handle
from bluefog._group.journal import Call, Journal
from bluefog._group.neighbors import Neighbors
from bluefog._group.objects import Objects, first_difference
from bluefog._native import Operation
from bluefog._process.newcomer import exit_as_too_late
from bluefog._tensors.adapter import adapter_for, form_of
from bluefog.errors import MismatchError, PeerLostError

T = TypeVar("T")


class Briefing(NamedTuple):
    #: How many loops of `bf.steps` came before the one that the member is in.
    phase: int
    #: What a newcomer must have in common with it.
    facts: list[str]
    results: dict[Call, bytes]


def choose_donors(needy: Sequence[int], able: Sequence[int], hosts: Sequence[int]) -> list[int]:
    """For each needy rank, an able one: among those that give to the fewest, one of its host."""
    donors: list[int] = []
    for rank in needy:
        costs = (
            (donors.count(it), hosts[it] != hosts[rank], (rank - it) % len(hosts)) for it in able
        )
        donors.append(min(zip(costs, able, strict=True))[1])
    return donors


class Admission(Neighbors, Objects):
    def __init__(self, job: _native.Job) -> None:
        super().__init__(job)
        self.journal = Journal() if self.may_grow else None
        #: How many loops of `bf.steps` the program has begun.
        self.phases = 0
        #: Undoes what the latest has set up. A program that breaks out may keep that loop alive.
        self.loop_cleanup = ExitStack()
        #: The checkpoint folders of the loops that have run to their end, each with its last step.
        self.finished_loops: dict[Path, int] = {}

    def is_newcomer(self) -> bool:
        """Whether this process has come to a running job, and has yet to enter its `bf.steps`.

        Use it to skip what only the first ranks should do, such as emptying a folder.
        """
        return self.may_grow and self.members is not None and self.members.is_newcomer

    def check_may_step(self, optimizer: str) -> None:
        """Wait while the job may have gone on without this rank, as in a partition."""
        given = self.loop_optimizers
        if self.may_grow and given is not None and optimizer not in given:
            raise RuntimeError(
                "this optimizer steps inside bf.steps, but was not passed to it, so a newcomer "
                "would lack its state; pass all optimizers as a list, and their models too"
            )
        if self.members:
            self.members.confirm()

    def recorded(self, operation: str, make: Callable[[], T], tensor: Any = None) -> T:
        """A collective call outside `bf.steps`. `tensor` is the one that it was given, if any."""
        journal, is_newcomer = self.journal, self.is_newcomer()
        if journal is None or self.loop_optimizers is not None:
            return make()
        if journal.is_full and not is_newcomer:
            return make()
        call = journal.next_call(operation)
        if is_newcomer:
            return cast(T, self._replay(operation, journal.replay(call), tensor))
        if isinstance(result := make(), Handle):
            return cast(T, result.then(lambda value: journal.record(call, value)))
        return cast(T, journal.record(call, result))

    def _replay(self, operation: str, value: Any, tensor: Any) -> Any:
        if not operation.endswith(("_object", "_checkpoint")):
            value = value.to(tensor.device) if hasattr(value, "to") else value
        if operation.endswith("_"):
            value = adapter_for(tensor).commit(tensor, value)
        if "nonblocking" in operation:
            return Handle(self, self.job.start(Operation.barrier(), None), lambda _: value)
        return value

    def facts(self) -> list[str]:
        """What all ranks must have in common, of the group's own state."""
        machines, settings = self.machine_topology, self.settings
        windows = [it for _, it in sorted(self.windows.items()) if it.tensor is not None]
        return [
            f"BLUEFOG_FUSION_THRESHOLD is {settings.fusion_threshold}",
            f"BLUEFOG_NODES_PER_MACHINE is {settings.nodes_per_machine}",
            f"the graph of set_topology is {self.topology.describe()}",
            f"the graph of set_machine_topology is {machines and machines.describe()}",
            f"set_skip_negotiate_stage is {self.per_edge}",
            f"the windows are {[f'{it.name}: {form_of(it.tensor)}' for it in windows]}",
        ]

    def check_facts(self, own: list[str], of_job: list[str]) -> None:
        if difference := first_difference(own, of_job):
            raise MismatchError(
                f"rank {self.rank} cannot join the job: there {difference[1]}, "
                f"but here {difference[0]}"
            )

    def brief(self, phase: int, facts: list[str]) -> None:
        """From now on, tell newcomers that the job is in this loop."""
        if self.members and self.journal:
            self.members.set_briefing(pickle.dumps(Briefing(phase, facts, self.journal.results)))

    def read_briefing(self) -> Briefing:
        """For a newcomer. It waits until the members have begun `bf.steps`."""
        assert self.members
        assert self.journal
        briefing: Briefing = pickle.loads(self.members.briefing() or exit_as_too_late())
        self.journal.adopt(self.journal.results | briefing.results)
        return briefing

    def enter(self, phase: int, facts: list[str], check: Callable[[], None]) -> int | None:
        """For a newcomer. Wait to be admitted, and give the step. None if the loop is over.
        `check` may raise to keep it out."""
        assert self.members
        while (briefing := self.read_briefing()).phase <= phase:
            if briefing.phase == phase:
                self.check_facts(facts, briefing.facts)
                check()
                if (step := self.members.enter(phase)) is not None:
                    return step
            time.sleep(0.05)
        return None

    def hand_over(
        self, pack: Callable[[], bytes], unpack: Callable[[bytes], None] | None
    ) -> list[int]:
        """Collective, after an admission. Each newcomer gives an `unpack`, which gets what `pack`
        returns on some rank that has the job's state. Returns the ranks that then have it."""
        self.update_view()
        while True:
            notes = self.gather_by_rank((unpack is None, self._names))
            able = [rank for rank, (has_state, _) in notes.items() if has_state]
            if not able:
                raise PeerLostError(
                    f"rank {self.rank} cannot join the job: all ranks that had its state are lost"
                )
            self._names = notes[able[0]][1]
            if not (needy := [rank for rank in notes if rank not in able]):
                return able
            donors = dict(zip(needy, choose_donors(needy, able, self.job.hosts), strict=True))
            sources = [donors[self.rank]] if unpack else []
            takers = [rank for rank, donor in donors.items() if donor == self.rank]
            data = np.frombuffer(pack() if takers else b"", np.uint8)
            # If a donor dies, another takes over in the next round.
            with suppress(PeerLostError):
                data = self.neighbor_allgather(data, src_ranks=sources, dst_ranks=takers)
                if unpack and len(data):
                    unpack(data.tobytes())
                    unpack = None

    def reopen_windows(self, vacated: list[int]) -> None:
        """Collective, after an admission. The program's windows take in those of the newcomers."""
        for _, window in sorted(self.windows.items()):
            if window.tensor is not None:
                self.job.run(window.native.reopen(vacated), None)
