"""What an algorithm can do in one step of `GossipOptimizer`.

The exchanges are here, and the rest is in `local.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from bluefog._gossip.buckets import Buckets, refuse_overlaps
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.stages import Stage
from bluefog._gossip.swap import Difference
from bluefog._gossip.windows import BucketWindows
from bluefog._group.neighbourhood import Edges
from bluefog._native import Codec
from bluefog.topology import Schedule
from bluefog.torch._step.gradient_mean import GradientMean
from bluefog.torch._step.inner import InnerOptimizer
from bluefog.torch._step.inner_state import is_from_torch
from bluefog.torch._step.local import LocalStep
from bluefog.torch._step.one_bit import OneBitExchange


class Combiner:
    """Carries out `Step.combine` for one optimizer. The compression chooses which kind.

    After a `Change` the optimizer makes a new one.
    """

    #: A 16-bit codec, which then compresses the step's other exchanges too.
    cast: Codec | None = None
    #: The optimizer sets this before it calls any method.
    gossip: Gossip
    #: Whether `start` has been called since the last `combine`.
    is_started = False

    def combine(self, step: Step) -> None:
        """x <- W x. The step is due."""
        raise NotImplementedError

    def combine_later(self, step: Step) -> None:
        """The same, but it may end as late as the first use of each parameter."""
        self.combine(step)

    def note_load(self) -> None:
        """`optimizer.load_state_dict` has been called."""

    def start(self, step: Step) -> None:
        """A forward pass leads to `combine`, which may begin in the background."""

    def around_step(self, step: Step) -> AbstractContextManager[None]:
        """A context manager that wraps the whole of `optimizer.step()`."""
        return nullcontext()


class Step(LocalStep):
    """One step, from the end of the last `optimizer.step()` to the end of the next.

    The methods that communicate do so only if the step `is_due`. All ranks call the same ones, in
    the same order. Those that take a name and tensors use the parameters if given neither.
    """

    def __init__(
        self, inner: InnerOptimizer, gossip: Gossip, period: int, combiner: Combiner
    ) -> None:
        super().__init__(inner, gossip, period)
        self._combiner = combiner
        #: Whether this step's exchange of the parameters has been made, or has failed.
        self.has_combined = False
        #: Whether any other exchange of this step has been made, or has failed.
        self.has_sent = False
        self._has_regrouped: bool | None = None
        self._has_met = False

    @property
    def round(self) -> int:
        """How many earlier steps were due. It is the place in the schedule."""
        return self._gossip.round

    @contextmanager
    def out_of_turn(self, round: int) -> Iterator[None]:
        """In the block this step counts as due, and has that round's edges. The schedule stays."""
        earlier, self._gossip.round, self._is_out_of_turn = self._gossip.round, round, True
        try:
            yield
        finally:
            self._gossip.round, self._is_out_of_turn = earlier, False

    @property
    def name(self) -> str:
        """The optimizer's name, which is the same on every rank."""
        return self._gossip.name

    @property
    def topology(self) -> Schedule:
        """The schedule that applies while no weights are assigned. It still has any lost ranks."""
        return self._gossip.routing.topology()

    def buckets(self) -> Buckets:
        """The parameters, grouped for sending."""
        return self._gossip.buckets()

    def stages(self) -> list[Stage]:
        """The parameters in runs that can be mixed one by one, if there are such."""
        return self._gossip.stages(self._inner.parameters.in_order_of_models)

    def draining_ranks(self) -> list[int]:
        """Those that are known to wait in `bf.join()`."""
        return self.group.job.draining()

    def edges(self) -> tuple[float, Edges, Edges]:
        """This round's own weight, and the rank and weight of each edge in and of each edge out.
        It is for an algorithm whose `needs` rule out assigned weights, such as `SHARES`."""
        return self._gossip.routing.fixed_edges(self.round)

    def barrier(self) -> None:
        """Wait for all ranks. It cannot meet a barrier of the program's."""
        self._gossip.barrier()

    def require_pairs(self) -> None:
        """Raise unless `skip_late_peer` can work."""
        if self.topology.degree > 1:
            why = f"a schedule with one peer a round, such as base_k(n), not {self.topology!r}"
        elif not is_from_torch(self._inner.plain):
            why = f"one of torch's own optimizers, not {type(self._inner.plain).__name__}"
        elif self.group.may_grow:
            why = "a job that takes no newcomers, since those need all ranks at the same step"
        else:
            return
        raise ValueError(f"a bounded wait needs {why}")

    def skip_late_peer(self, max_wait: float) -> None:
        """Leave out this round's edge, at both ends, unless the peer comes within so many seconds.
        Call it first in each step. It may advance `round`, and it needs `Needs.SYMMETRIC`."""
        self.evaluate()
        if self.is_due and not self._has_met:
            self._gossip.meet(max_wait)
            self._has_met = True

    def require_static_graph(self) -> None:
        """Raise if the topology changes from round to round."""
        self._gossip.routing.static_graph()

    def windows(self, prefix: str = "", *, is_first: bool = False) -> BucketWindows:
        """A window on each bucket. Collective, unless they are open on the same parameters. With
        `is_first`, it frees those that an earlier optimizer has left."""
        if is_first:
            self._gossip.free_unused_windows()
        return self._gossip.open_windows(prefix)

    def gradient_mean(self) -> GradientMean:
        """Makes what averages the gradients, bucket by bucket as backward reaches them."""
        return GradientMean(self._gossip)

    def one_bit_exchange(self) -> OneBitExchange:
        """Makes what mixes by signs, in the background."""
        return OneBitExchange(self._gossip, self._inner.plain)

    def refuse_overlaps(self) -> None:
        """Raise if parameters share a part of their memory, which adding to each would change
        twice. `state` checks that too."""
        refuse_overlaps(self._gossip.adapter, self.parameters())

    @contextmanager
    def _with_inner_state(self, move: Callable[[str, Sequence[Tensor]], None]) -> Iterator[None]:
        """After the block has mixed the parameters, call `move` on the inner optimizer's state."""
        state = self._inner.state
        # Ranks that count their calls per edge need not meet in a collective.
        if not state or not self.communicates or self._gossip.routing.counts_per_edge:
            yield
            return
        state.follow(self.parameters())
        yield
        if tensors := state.shared(self.parameters()):
            move("state", tensors)
        state.follow(self.parameters(), tensors)

    def start_combining(self) -> None:
        """Start `combine` in the background, if this loop has shown that to be safe."""
        # A mix cannot be added to an infinity as a difference.
        is_unbounded = self._inner.finite and self._inner.finite.unbounded
        if not (self._combiner.is_started or self.has_combined or is_unbounded):
            self._combiner.start(self)

    def finish_combining(self) -> None:
        """Combine now, if `start_combining` has been called in this step."""
        if self._combiner.is_started:
            self.combine()

    @torch.no_grad()
    def combine(self, waits: bool = True) -> None:
        """x <- W x, with this round's weights and the optimizer's compression, once in a step.
        Unless it `waits`, the first use of each parameter does. All ranks must choose the same."""
        if self.has_combined or not self.is_due:
            return
        self.has_combined = True
        with self._with_inner_state(self._gossip.mix):
            (self._combiner.combine if waits else self._combiner.combine_later)(self)

    def _sends(self) -> bool:
        sends = self.is_due and self.communicates
        self.has_sent |= sends
        return sends

    def mix(self, name: str, tensors: Sequence[Tensor]) -> None:
        """t <- W t for other tensors. Of the compressions, only casts apply."""
        if self._sends():
            self._gossip.mix(name, tensors)

    def average(self, name: str = "", tensors: Sequence[Tensor] | None = None) -> None:
        """Overwrite the tensors with their exact mean over all ranks."""
        average = self._gossip.average
        if tensors is not None and self._sends():
            average(name, tensors)
        elif self._sends():
            with self._with_inner_state(average):
                average(name, self.trainable())

    def differences(
        self, name: str = "", tensors: Sequence[Tensor] | None = None
    ) -> list[Difference]:
        """For each in-neighbour of this round, its tensors minus this rank's. Casts apply."""
        return self._start_differences(name, tensors, is_awaited=True)()

    def start_differences(
        self, name: str = "", tensors: Sequence[Tensor] | None = None
    ) -> Callable[[], list[Difference]]:
        """The same in the background. Leave the tensors alone until you call the result, once."""
        return self._start_differences(name, tensors, is_awaited=False)

    def _start_differences(
        self, name: str, tensors: Sequence[Tensor] | None, is_awaited: bool
    ) -> Callable[[], list[Difference]]:
        if not self._sends():
            return list
        tensors = self.parameters() if tensors is None else tensors
        return self._gossip.start_differences(name, tensors, is_awaited).differences

    def has_regrouped(self, **shared: object) -> bool:
        """Whether state that depends on who takes part must start again. All ranks get the same.

        It is true in the first round, after an uneven `join`, and within 16 rounds after a rank
        has died or joined. For that, every 16th round gathers a few bytes from all ranks. It is
        also true, with a warning, if the keywords' values then differ between them.
        """
        if self._has_regrouped is None and self._sends():
            named = {name.replace("_", " "): value for name, value in shared.items()}
            self._has_regrouped = self._gossip.has_regrouped(named)
        return bool(self._has_regrouped)
