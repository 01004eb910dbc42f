"""`Gossip`: a set of tensors that the ranks of a group mix on a schedule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bluefog._gossip.buckets import Bucket, Buckets, Tensor, overwrite_packed
from bluefog._gossip.exchanges import Exchanges, Finish
from bluefog._gossip.kept import KeptState
from bluefog._gossip.mean import overwrite_with_mean
from bluefog._gossip.meetings import Meetings
from bluefog._gossip.membership import MembershipCheck
from bluefog._gossip.routing import Routing, mean
from bluefog._gossip.stages import Stage, cut
from bluefog._gossip.swap import Swap, is_encoded
from bluefog._gossip.windows import BucketWindows, free_unused_windows
from bluefog._group import Group
from bluefog._native import Codec, Operation, Weights
from bluefog._tensors.adapter import Adapter
from bluefog._tensors.numpy import NUMPY


class Gossip:
    """Owns the buckets, the exchanges and the state of one set of tensors. It takes no step by
    itself: its user calls `mix` or another exchange, and then advances `round`.

    The methods that take a name and tensors exchange any other list of tensors along the same
    edges. Given neither, they exchange `tensors()`.

    Args:
        group: The ranks that take part.
        tensors: Returns the tensors. It is called for each exchange, since some may get frozen.
        name: The prefix of the operations' names. It is the same on all ranks.
        adapter: The adapter for the tensors' library.
        routing: Chooses each round's edges. By default those of the group's static graph.
        cast: A 16-bit codec for the messages of `mix` and `start_differences`.
    """

    def __init__(
        self,
        group: Group,
        tensors: Callable[[], Sequence[Tensor]],
        *,
        name: str = "gossip",
        adapter: Adapter[Tensor] = NUMPY,
        routing: Routing | None = None,
        cast: Codec | None = None,
    ) -> None:
        self.group, self.tensors, self.name, self.adapter = group, tensors, name, adapter
        self.routing, self._cast = routing or Routing(group), cast
        self.kept, self.membership = KeptState(adapter), MembershipCheck()
        self.windows, self._meetings = BucketWindows(group), Meetings(group, name, self.routing)
        self.rewind()

    def rewind(self) -> None:
        """Drop the exchanges in flight, and go to the start of the schedule."""
        #: The place in the schedule.
        self.round = 0
        self.exchanges = Exchanges(self.group.job)
        self._meetings.forget_round()
        self._buckets: dict[tuple[str, bool], Buckets] = {}
        self._swaps: dict[tuple[str, bool], Swap] = {}
        #: The stages, after the buckets that hold the same tensors.
        self._stages: tuple[Buckets | None, list[Stage]] = None, []

    def _new_buckets(self, name: str, tensors: Sequence[Tensor], **options: Any) -> Buckets:
        name = f"{self.name}.{name}".removesuffix(".")
        return Buckets(self.group, self.adapter, name, tensors, **options)

    def buckets(
        self,
        name: str = "",
        tensors: Sequence[Tensor] | None = None,
        *,
        staged: bool = False,
        is_coded: bool = False,
    ) -> Buckets:
        """The buckets for these tensors. They are reused until a tensor is replaced or moves."""
        tensors = self.tensors() if tensors is None else tensors
        if not ((buckets := self._buckets.get((name, staged))) and buckets.hold(tensors)):
            buckets = self._new_buckets(name, tensors, staged=staged, is_coded=lambda _: is_coded)
            self._buckets[name, staged] = buckets
        return buckets

    def _swap(
        self, name: str, tensors: Sequence[Tensor], codec: Codec | None, staged: bool = False
    ) -> Swap:
        if not ((swap := self._swaps.get((name, staged))) and swap.buckets.hold(tensors)):
            is_coded = is_encoded if codec else lambda _: False
            buckets = self._new_buckets(name, tensors, staged=staged, is_coded=is_coded)
            swap = self._swaps[name, staged] = Swap(buckets, codec, self.exchanges)
        return swap

    def _swap_edges(self) -> tuple[Weights, bool, tuple[int, int]]:
        """This round's arguments of `Swap.start`."""
        weights = self.routing.averaging_weights(self.round)
        return weights, self.routing.counts_per_edge, (self.round, self.group.rank)

    def start_swap(
        self,
        name: str,
        tensors: Sequence[Tensor],
        codec: Codec | None,
        keep: bool = True,
        is_awaited: bool = True,
    ) -> Swap:
        """Send the tensors along this round's edges. With `keep`, the buffers are reused. Unless
        it `is_awaited`, the program may go on before the swap's result is asked for."""
        swap = self._swap(name, tensors, codec)
        if not keep:
            del self._swaps[name, False]
        with self.routing.rejecting(bucket.name for bucket in swap.buckets):
            edges = self._swap_edges()
        swap.start(*edges, is_awaited)
        return swap

    def start_differences(self, name: str, tensors: Sequence[Tensor], is_awaited: bool) -> Swap:
        name = f"{name}.each".removeprefix(".")
        return self.start_swap(name, tensors, self._cast, is_awaited=is_awaited)

    def mix(self, name: str = "", tensors: Sequence[Tensor] | None = None) -> None:
        """x <- W x, with this round's weights."""
        if self._cast:
            swap = self.start_swap(name, self.tensors() if tensors is None else tensors, self._cast)
            return swap.add_pull(swap.buckets)
        buckets = self.buckets(name, tensors)
        with self.routing.rejecting(bucket.name for bucket in buckets):
            route = self.routing.route(self.round)
        self.exchanges.run(buckets, route)

    def stages(self, ordered: Callable[[Sequence[Tensor]], list[Tensor]]) -> list[Stage]:
        """The tensors in stages, which follow one another as `ordered` says. It is empty if they
        cannot be mixed apart: staging buffers may stand for the same memory."""
        if (whole := self.buckets()) is not self._stages[0]:
            is_in_place = all(bucket.is_in_place for bucket in whole)
            runs = list(cut(ordered(whole.tensors))) if is_in_place else []
            self._stages = whole, [self._stage(at, it, len(runs)) for at, it in enumerate(runs)]
        return self._stages[1]

    def _stage(self, index: int, tensors: Sequence[Tensor], count: int) -> Stage:
        buckets = self._new_buckets(f"stage{index}", tensors, tag=count)
        return Stage(buckets, self._cast and Swap(buckets, self._cast, self.exchanges))

    def prepare_stage_mix(self) -> Callable[[Stage], list[tuple[Bucket, Finish]]]:
        """Returns a function that starts this round's `mix` of one stage in the background. Leave
        each bucket's tensors alone until you have called its `Finish`. The peers must mix in stages
        too. If this method raises, they have been told nothing."""
        if self._cast:
            edges = self._swap_edges()

            def start(stage: Stage) -> list[tuple[Bucket, Finish]]:
                assert stage.swap
                stage.swap.start(*edges, False)
                return stage.swap.pulls()

            return start
        route, exchanges = self.routing.route(self.round), self.exchanges
        return lambda stage: exchanges.one_by_one(
            stage.buckets, exchanges.start(stage.buckets, lambda it: route((it.view, None)), False)
        )

    def meet(self, max_wait: float) -> None:
        """Drop this round's edges unless both ends come within `max_wait` seconds of each other.
        All ranks call this once in each round, before its exchanges. It may advance `round`."""
        self.round = self._meetings.hold(self.round, max_wait)

    def is_surely_finite(self) -> bool:
        """A quick look at `tensors()`, which works if `mix` has them in place on the host."""
        buckets = self._buckets.get(("", False))
        if buckets is None or not buckets.hold(self.tensors()):
            return False
        return buckets.are_surely_finite()

    def prepare_early_mix(self, tensors: Sequence[Tensor]) -> Callable[[], Finish]:
        """Returns a function that starts mixing `tensors` in the background, while the program goes
        on using them. If this method raises, nothing has been sent to the peers."""
        if not self._cast:
            route = self.routing.route(self.round)
            buckets = self.buckets("", tensors, staged=True)
            return partial(self.exchanges.start_early, buckets, route)
        # Encoding reads a tensor at once, so only the others need staging.
        swap = self._swap("", tensors, self._cast, staged=not all(map(is_encoded, tensors)))
        edges = self._swap_edges()

        def start() -> Finish:
            swap.start(*edges, False)
            return lambda: swap.add_pull(self._swap("", tensors, self._cast).buckets)

        return start

    def average(self, name: str = "", tensors: Sequence[Tensor] | None = None) -> None:
        """Overwrite the tensors with their mean over all ranks, by allreduce."""
        self.exchanges.run(self.buckets(f"{name}.mean".removeprefix("."), tensors), mean)

    def raise_failure(self, wait: bool = False) -> None:
        """As `Exchanges.raise_failure`. State that the ranks must agree on then starts again."""
        try:
            self.exchanges.raise_failure(wait)
        except Exception:
            self.membership.asks_restart = True
            raise

    def open_windows(self, prefix: str = "") -> BucketWindows:
        """Have a window on each bucket. Collective, unless they are open on the same tensors."""
        self.windows.open(self.buckets(), self.routing.static_graph(), prefix)
        return self.windows

    def free_unused_windows(self) -> None:
        """Collective. Free the windows of earlier `Gossip`s that had these tensors, or are gone."""
        free_unused_windows(self.group, self.tensors())

    def barrier(self) -> None:
        """A barrier with this gossip's name, so that it cannot match one of the program's."""
        self.group.job.run(Operation.barrier(), self.name)

    def has_regrouped(self, shared: dict[str, object]) -> bool:
        """Whether to reset state after a change of members. Call it on all ranks in each round."""
        return self.membership.must_restart(self.group, self.name, self.round, shared)

    # The next three are for calls that are made once on a whole model. They take tensors of any
    # library and layout, and pin nothing.

    def overwrite(self, change: Callable[[Tensor], object]) -> None:
        """Call `change` on each bucket as one flat tensor, and copy its writes back."""
        overwrite_packed(self.tensors(), change)

    def broadcast(self, root: int) -> None:
        self.overwrite(lambda flat: self.group.broadcast_(flat, root))

    def average_exactly(self, weight: float = 1.0) -> None:
        """Overwrite the tensors with the mean of `mean.py`, in which this rank has `weight`."""
        self.overwrite(lambda flat: overwrite_with_mean(self.group, flat, weight))

    def state_dict(self, owners: Sequence[Tensor]) -> dict[str, Any]:
        """The kept state, by the positions of its tensors in `owners`."""
        check = self.membership.result, self.membership.asks_restart
        # These keys are part of the checkpoint format.
        return {"rank": self.group.rank, "census": check, **self.kept.state_dict(owners)}

    def load_state_dict(self, state: dict[str, Any] | None, owners: Sequence[Tensor]) -> None:
        """With None, the kept state starts afresh. After an error nothing has changed."""
        kept, membership = KeptState(self.adapter), MembershipCheck()
        if state:
            kept.load_state_dict(state, owners)
            membership = MembershipCheck(*state["census"])
            # Programs written for DDP give all ranks one rank's state.
            membership.asks_restart |= state["rank"] != self.group.rank
        self.kept, self.membership = kept, membership
        self._meetings.forget_round()
