"""`join`, in which a rank that has run out of data *drains*: it waits, and holds up no one.

When all ranks have drained, the participants catch up with the rank that has come furthest. A rank
that still works can also ask the drained ones for their state, to save a checkpoint.
"""

from collections.abc import Callable, Mapping
from functools import partial, singledispatch
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bluefog._group.objects import Objects, naming
from bluefog._native import Operation
from bluefog.errors import PeerLostError

T = TypeVar("T")


@singledispatch
def copy_state(owner: Any, group: Objects, root: int) -> None:
    """Collective. Give an object the state that it has on `root`."""
    is_root = group.rank == root
    state = group.broadcast_object(owner.state_dict() if is_root else None, root)
    if not is_root:
        owner.load_state_dict(state)


class _Arrival(NamedTuple):
    """What a rank tells all others when they meet."""

    #: The position of each of its participants, by its group's key and its name.
    positions: dict[Any, Any]
    has_objects: bool = False
    note: Any = None
    #: Set by a rank that is saving a checkpoint: the `join` keywords whose values it needs.
    question: list[str] | None = None
    #: If this rank has answered such a question, the rank that had joined last by then.
    earlier_last: int | None = None


class Draining(Objects):
    def join(self, /, **state: Any) -> int:
        """Wait until every rank has run out of data and called this, without holding others up.

        Meanwhile this rank's edges drop out, their weight going to each receiver's own tensor, and
        collectives run over the ranks that still work. Afterwards all ranks work together again,
        and their optimizers are at the same place in their schedules, as are torch's schedulers on
        them.

        Args:
            **state: An object with `state_dict` and `load_state_dict`, such as a moving average of
                the model, gets the state of the rank that has come furthest. All ranks pass the
                same ones. Any other value stays this rank's own. If the others save a checkpoint
                meanwhile, these keywords are this rank's `extra` in it.

        Returns:
            The last rank to join: the one that has made the most calls, or else the latest of
            those.
        """
        return self.drain(state)[0]

    def drain(self, state: dict[str, Any], note: Any = None) -> tuple[int, list[Any]]:
        """As `join`. Also returns the `note` of every rank."""
        objects = {
            name: it
            for name, it in sorted(state.items())
            if hasattr(it, "state_dict") and hasattr(it, "load_state_dict")
        }
        # Strong references, so that no participant is collected after the peers have heard of it.
        groups = {group.key: group for group in (self, *self.subgroups)}
        participants = {
            (key, name): it
            for key, group in groups.items()
            for name, it in group.participants.items()
        }
        last = None
        while True:
            positions = {name: it.position() for name, it in participants.items()}
            last, everyone = self._meet(_Arrival(positions, bool(objects), note, None, last))
            questions = [it.question for it in everyone.values() if it.question is not None]
            if not questions:
                break
            asked = (state.keys() & questions[0]) - objects.keys()
            self.gather_by_rank((list(objects), {name: state[name] for name in asked}))
        passes = dict.fromkeys(everyone, 0)
        for name in sorted(participants):
            ranks = groups[name[0]].ranks
            present = {i: everyone[r].positions for i, r in enumerate(ranks) if r in everyone}
            if all(name in it for it in present.values()):
                by_rank = {rank: it[name] for rank, it in present.items()}
                for rank, count in participants[name].resync(by_rank, objects.values()).items():
                    passes[ranks[rank]] += count
        if any(it.has_objects for it in everyone.values()) and (
            group := self._group_of_objects(everyone, groups)
        ):
            # Ranks that exchange rarely can differ in passes but not in calls.
            ranks = ((index, rank) for index, rank in enumerate(group.ranks) if rank in passes)
            group.copy_objects(objects, {i: (passes[rank], rank == last) for i, rank in ranks})
        return last, [it.note for it in everyone.values()]

    def ask_drained(self, names: list[str]) -> dict[int, tuple[list[str], dict[str, Any]]]:
        """Collective among the ranks that still work. Returns, for each rank that waits in `join`,
        the keywords of its stateful objects, and its plain values for the keywords in `names`."""
        self._meet(_Arrival({}, question=names))
        answers: dict[int, Any] = self.gather_by_rank(None)
        return {rank: answer for rank, answer in answers.items() if answer}

    def meet(self, note: T) -> dict[int, T]:
        """Wait until all ranks have called this and have no call in flight. Gives their notes."""
        # A slower rank must not end its step without the ranks that have begun to drain.
        self.job.run(Operation.barrier(), None)
        return {rank: it.note for rank, it in self._meet(_Arrival({}, note=note))[1].items()}

    def from_furthest(self, progress: Mapping[int, Any], copy: Callable[[int], None]) -> None:
        """Collective. Call `copy(root)` for the furthest rank, or for the next if that dies."""
        while True:
            root = max(progress, key=progress.__getitem__)
            try:
                return copy(root)
            except PeerLostError:
                if not self.survives or root in (living := self.gather_by_rank(None)):
                    raise
                progress = {rank: progress[rank] for rank in living}

    def _meet(self, arrival: _Arrival) -> tuple[int, dict[int, _Arrival]]:
        """Wait until all ranks have called this. Gives the last to come, and what each brought."""
        if self.parent:
            raise ValueError("a rank joins all its groups at once; call bf.join() with no group")
        last = int(np.asarray(self.job.run(Operation.drain(), None)).view(np.uint64)[0])
        everyone = self.gather_by_rank(arrival)
        if early := [rank for rank in self.job.draining() if rank not in everyone]:
            raise PeerLostError(
                f"join on rank {self.rank}: rank {early[0]} was interrupted in it, and has "
                "called it again; shutdown() and init() on all ranks bring them back in step"
            )
        # The engine counts calls anew after a question, and so may take an idle rank for the last.
        if last in everyone and (earlier := everyone[last].earlier_last) is not None:
            last = earlier
        return last, everyone

    def _group_of_objects(self, everyone: dict[int, _Arrival], groups: dict[Any, Any]) -> Any:
        """The group in which this rank trains, to which the objects of `join` belong. None for a
        rank that trains in none while others do."""
        keys = {rank: sorted({key for key, _ in it.positions}) for rank, it in everyone.items()}
        if not any(key != self.key for own in keys.values() for key in own):
            return self
        for rank, own in keys.items():
            if len({ranks for ranks, _ in own}) > 1:
                raise ValueError(
                    f"join cannot tell whose its objects are, since rank {rank} trains in several "
                    "groups; copy them yourself, apart from torch's schedulers, which it finds"
                )
        return groups[keys[self.rank][0]] if keys[self.rank] else None

    def copy_objects(self, objects: dict[str, Any], progress: Mapping[int, Any]) -> None:
        self.agree("join", [f"{name} is a {type(it).__name__}" for name, it in objects.items()])
        for name, owner in objects.items():
            with naming(f"join, copying {name}"):
                self.from_furthest(progress, partial(copy_state, owner, self))
