"""`ElasticSampler`, and the `Share` through which `bf.steps` steers it."""

from collections.abc import Iterator, Mapping, Sized
from functools import lru_cache
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from bluefog._arguments import as_count
from bluefog._default_group import default_group
from bluefog._group import Group
from bluefog.torch._elastic.plan import Counts, Plan

#: A rank's progress is one number: that of the plan above so many bits, and its count below.
_COUNT_BITS = 40
#: What one step may draw beyond two epochs' worth, before it is taken to be looping for ever.
_SPARE_DRAWS = 1 << 16


class Report(NamedTuple):
    """What a rank tells the others of its share."""

    plan: Plan
    counts: Counts
    #: The last known progress of lost ranks.
    of_lost: dict[int, int]


def _next_plan(reports: Mapping[int, Report], ranks: list[int], keeps_drawn: bool) -> Plan:
    plan = reports[min(reports)].plan
    counts: dict[int, Counts] = {}
    for report in reports.values():
        for rank, progress in report.of_lost.items():
            number, trained = divmod(progress, 1 << _COUNT_BITS)
            counts |= {rank: Counts(trained, trained)} if number == plan.number else {}
    for rank, (theirs, (trained, drawn), _) in reports.items():
        counts[rank] = (
            Counts(trained, drawn if keeps_drawn else trained) if theirs == plan else Counts()
        )
    return plan.successor(counts, ranks)


class Share:
    """This rank's part of the plan, and how much of it has been drawn and trained on.

    A loader with workers draws samples some batches before they are trained on. That *lookahead*
    is what it draws in the first step beyond the least that it draws in a later one.
    """

    def __init__(self) -> None:
        self.is_in_loop = False
        self._lookahead: int | None = None
        #: The draws for that measurement: so far, and by the end of the first step.
        self._total = self._in_first_step = 0
        self.in_this_step = 0
        self.start(Plan())

    def start(self, plan: Plan, drawn: int = 0) -> None:
        self.plan, self.drawn = plan, drawn

    @property
    def trained(self) -> int:
        """Never more than the truth, so that in doubt a sample is repeated."""
        return 0 if self._lookahead is None else max(self.drawn - self._lookahead, 0)

    @property
    def progress(self) -> int:
        return self.plan.number << _COUNT_BITS | self.trained

    def draw(self, rank: int) -> int:
        self.drawn += 1
        self._total += 1
        self.in_this_step += 1
        return self.plan.position(rank, self.drawn - 1)

    def drop_lookahead(self) -> None:
        """A new iteration begins, so what an earlier one has fetched ahead will not be used."""
        if not self._in_first_step:
            self._total = 0
        if not self._in_first_step or self._lookahead is not None:
            self.drawn = self.trained

    def end_step(self) -> None:
        if self._in_first_step and self.in_this_step:
            self._lookahead = max(self._lookahead or 0, self._in_first_step - self.in_this_step)
        self._in_first_step, self.in_this_step = self._in_first_step or self._total, 0

    def report(self, group: Group) -> Report:
        of_lost = group.members.samples_of_lost() if group.members else {}
        return Report(self.plan, Counts(self.trained, self.drawn), of_lost)

    def replan(self, reports: Mapping[int, Report], ranks: list[int], rank: int) -> None:
        """All ranks call this with the same reports. From now on `ranks` share the samples."""
        plan = _next_plan(reports, ranks, keeps_drawn=True)
        self.start(plan, len(plan.held.get(rank, ())))

    @staticmethod
    def remainder(reports: Mapping[int, Report]) -> dict[str, Any]:
        """What has not been trained on, as the sampler's state."""
        plan = _next_plan(reports, [], keeps_drawn=False)
        return {"cursor": plan.cursor, "backlog": plan.backlog}


class ElasticSampler(Sampler[int]):
    """Shares each epoch among the ranks that are there. Give it to a `DataLoader`, and to `steps`.

    Inside `steps` it never ends: one epoch follows another, each in a new order. What a rank leaves
    undone goes to the others, so a few samples may come twice, but none is skipped. All ranks
    should draw equally many in a step. If the loader has workers, begin to iterate inside the loop.

    Outside `steps`, each iteration gives this rank's share of the next epoch. The shares are filled
    up to the same length, as `DistributedSampler`'s are.

    Args:
        dataset: Anything with a length, which is the same on all ranks.
        shuffle: If false, each epoch is in the dataset's order.
        seed: Decides the orders. All ranks give the same.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: SupportsIndex = 0) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"the dataset must have a length, but is a {type(dataset).__name__}")
        self._length = as_count("the dataset's length", len(dataset))
        self._shuffle, self._seed = bool(shuffle), as_count("seed", seed, 0, 2**32 - 1)
        self._order = lru_cache(2)(self._new_order)
        self._share = Share()

    def _new_order(self, epoch: int) -> NDArray[np.int64]:
        # Unlike numpy's newer generators, this one gives the same numbers in every version.
        return np.random.RandomState([self._seed, epoch]).permutation(self._length)

    def __repr__(self) -> str:
        return f"ElasticSampler({self._length} samples, shuffle={self._shuffle}, seed={self._seed})"

    def __len__(self) -> int:
        """One rank's share of an epoch."""
        return -(-self._length // len(default_group().view.members))

    @property
    def epoch(self) -> int:
        """The epoch of this rank's next sample, from 0."""
        plan, rank = self._share.plan, default_group().rank
        position = plan.position(rank, self._share.trained) if rank in plan.ranks else plan.cursor
        return position // self._length

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Choose the epoch of the next iteration. Inside `steps` this has no effect."""
        if not self._share.is_in_loop:
            self._share.start(Plan(as_count("epoch", epoch, 0) * self._length))

    def __iter__(self) -> Iterator[int]:
        share, rank, length = self._share, default_group().rank, self._length
        share.drop_lookahead()
        if not share.is_in_loop:
            if share.plan.ranks:
                self.set_epoch(self.epoch)
            share.start(share.plan.successor({}, default_group().view.members))
        plan, most = share.plan, 2 * length + _SPARE_DRAWS
        rest_of_epoch = len(plan.backlog) + length - plan.cursor % length
        while share.is_in_loop or share.drawn * len(plan.ranks) < rest_of_epoch:
            if share.is_in_loop and share.in_this_step > most:
                raise RuntimeError(
                    f"one step of bf.steps has drawn {most} samples, from an ElasticSampler that "
                    "never ends there; take one batch in each step, with next(batches)"
                )
            epoch, place = divmod(share.draw(rank), length)
            yield int(self._order(epoch)[place]) if self._shuffle else place
        self.set_epoch(plan.cursor // length + 1)

    def state_dict(self) -> dict[str, Any]:
        """What is left to train on, if the other ranks have come as far as this one."""
        group = default_group()
        return Share.remainder(dict.fromkeys(group.view.members, self._share.report(group)))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from there, with any number of ranks. All of them load the same state."""
        share = self._share
        plan = Plan(state["cursor"], list(state["backlog"]), number=share.plan.number)
        share.start(plan.successor({}, share.plan.ranks) if share.is_in_loop else plan)


def share_of(sampler: ElasticSampler) -> Share:
    return sampler._share  # noqa: SLF001
