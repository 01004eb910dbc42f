"""Drift correction of a torch optimizer's gradients. `bluefog._gossip.drift` has the exchange."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from bluefog._gossip.drift import BOOST, RATE, Blocks, Coder, DriftExchange, Heard
from bluefog._gossip.epoch import place_in
from bluefog._gossip.exchanges import Call, Started
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.kept import KeptState
from bluefog.errors import DeviceError
from bluefog.torch._step.drift_stages import DriftStages, Plan
from bluefog.torch._step.gain import Gain, sample
from bluefog.torch._step.slab import FusedCoder, Slab
from bluefog.torch._step.slopes import Slopes, Sums
from bluefog.torch._step.usage import Usage
from bluefog.torch._tensors.adapter import TORCH
from bluefog.torch._tensors.norms import length
from bluefog.torch._tensors.private_api import is_view


def _forms(parameters: Sequence[Tensor]) -> list[object]:
    return [(id(p), p.device, p.dtype, p.shape) for p in parameters]


class DriftCorrection:
    """One optimizer's trackers and corrections."""

    def __init__(self, gossip: Gossip, inner: Optimizer, has_gain: bool) -> None:
        self._gossip, self._exchange = gossip, DriftExchange(gossip.group, f"{gossip.name}.drift")
        self._state = KeptState(gossip.adapter)
        #: Why the last exchange failed. The step goes on, so that all ranks make its other calls.
        self.failure: Exception | None = None
        #: LBFGS minimizes the corrected loss in each step. The boost would make it overshoot, and
        #: so does the correction alone if the ranks' losses differ much in curvature.
        self._minimizes = isinstance(inner, LBFGS)
        self._first_lengths: list[float] = []
        self.gain = Gain(inner)
        self.gain.applies &= has_gain
        self._usage = Usage()
        self._slabs: list[Slab] = []
        self._forms: list[object] | None = None
        #: It is quicker to take than the forms, but also changes when a parameter moves.
        self._fingerprint: object = None
        self._plan: Plan | None = None

    def _arrange(self, parameters: Sequence[Tensor]) -> None:
        if (fingerprint := TORCH.fingerprint(parameters)) != self._fingerprint:
            if (forms := _forms(parameters)) != self._forms:
                self._make_slabs(parameters)
            self._fingerprint, self._forms = fingerprint, forms

    def _make_slabs(self, parameters: Sequence[Tensor]) -> None:
        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for p in parameters:
            dtype = torch.promote_types(p.dtype.to_real(), torch.float32)
            kinds.setdefault((p.device, dtype), []).append(p)
        self._slabs = [
            Slab.adopting(held, dtype, self._state) for (_, dtype), held in kinds.items()
        ]
        self._plan = None
        self._usage.arrange(parameters)
        # A view would keep the whole of its old block alive.
        for name in ("tracker", "correction"):
            for p, kept in self._left_out(name):
                self._state.put(name, p, kept.clone() if is_view(kept) else kept)

    def _left_out(self, name: str) -> list[tuple[Tensor, Tensor]]:
        """The parameters that are frozen at present, each with its state."""
        arranged = {p for slab in self._slabs for p in slab.parameters}
        return [(p, kept) for p, kept in self._state.items(name) if p not in arranged]

    def slopes(
        self, parameters: list[Tensor], share: float, exchanges: bool, may_sum: bool
    ) -> Slopes:
        """Update the trackers from the gradients, and return what to add to each gradient.

        Args:
            parameters: Those that the inner optimizer is training.
            share: The part of the passes between two exchanges that these gradients stand for.
            exchanges: Whether to exchange the trackers.
            may_sum: Whether the result may be `Sums`.
        """
        self._arrange(parameters)
        if 0 < share < 1:
            self.gain.reset()
        if share:
            self._usage.note_gradients()
        rate, boost = 1 - (1 - RATE) ** min(share, 1), 0 if self._minimizes else BOOST
        is_on_host = all(slab.is_on_host for slab in self._slabs)
        # Between local steps the ranks part, and longer steps would take them further apart.
        with self._gauging(exchanges and share >= 1):
            if exchanges and is_on_host and not self._gossip.routing.is_hierarchical:
                slopes = self._in_two_passes(rate, boost, may_sum)
            else:
                slopes = self._by_operations(rate, boost, exchanges)
        for p in self._usage.unused():
            del slopes[p]
        return slopes

    @contextmanager
    def _gauging(self, is_wanted: bool) -> Iterator[None]:
        """Show the gain what the inner optimizer gets. The mixed tracker is its running mean."""
        gauged = self._slabs if self.gain.applies and is_wanted else []
        probe = max((sample(slab.tracker) for slab in gauged), key=len, default=None)
        faded = None if probe is None else probe * (1 - RATE)
        yield
        if probe is not None and faded is not None:
            self.gain.see(probe - faded)

    def _blocks(self) -> list[Blocks]:
        return [slab.blocks(self._gossip.group.job) for slab in self._slabs]

    def _by_operations(self, rate: float, boost: float, exchanges: bool) -> Slopes:
        for slab in self._slabs if rate else ():
            slab.track(rate)
        blocks, slopes = self._blocks(), Slopes()
        has_changed = exchanges and self._try_exchange(blocks)
        for slab, each in zip(self._slabs, blocks, strict=True):
            slopes.update(slab.slopes(each, boost if has_changed else None))
        return slopes

    def _in_two_passes(self, rate: float, boost: float, may_sum: bool) -> Slopes:
        blocks, job = self._blocks(), self._gossip.group.job
        coders = [
            FusedCoder(slab, it.change, job, rate=rate, boost=boost, adds_gradients=may_sum)
            for slab, it in zip(self._slabs, blocks, strict=True)
        ]
        if not self._try_exchange(blocks, coders):
            return self._by_operations(0, boost, exchanges=False)
        parts = chain.from_iterable(coder.parts() for coder in coders)
        return Sums(parts) if may_sum else dict(parts)

    def _try_exchange(self, blocks: list[Blocks], coders: Sequence[Coder] = ()) -> bool:
        idle, note = self._usage.idle, self.gain.note()
        try:
            with self._following_epoch():
                self._hear(self._exchange.run(self._gossip, blocks, idle, note, coders))
        except (TypeError, ValueError, DeviceError) as error:
            self.failure = error
            return False
        if self._minimizes:
            self._refuse_divergence()
        return True

    @contextmanager
    def _following_epoch(self) -> Iterator[None]:
        """If the corrections start again in the block, those of frozen parameters do too."""
        epoch = self._exchange.epoch.number
        try:
            yield
        finally:
            if self._exchange.epoch.number != epoch:
                for p, _ in self._left_out("correction"):
                    self._state.forget("correction", p)

    def _hear(self, heard: Heard) -> None:
        others = self._gossip.group.size - len(self._gossip.group.view.lost) - 1
        self.gain.hear(heard.extras, heard.others / others if others else 1)

    def plan(self, parameters: list[Tensor], stages: list[list[Tensor]]) -> Plan:
        """For `in_stages`. The `parameters` are as for `slopes`."""
        self._arrange(parameters)
        ids = [list(map(id, stage)) for stage in stages]
        if not self._plan or self._plan.stages != ids:
            self._plan = Plan(self._exchange.name, self._slabs, ids)
        return self._plan

    @contextmanager
    def in_stages(self, plan: Plan, start: Callable[[Call], Started]) -> Iterator[DriftStages]:
        """As `slopes` for a whole step, with the gain applied. `start` starts its calls."""
        gossip, exchange = self._gossip, self._exchange
        blocks = [Blocks(slab.tracker, slab.correction, None) for slab in self._slabs]
        with (
            self.gain.applied(),
            self._gauging(True),
            self._following_epoch(),
            exchange.swap(gossip, blocks, ()) as swap,
        ):
            stages = DriftStages(gossip, swap, self._usage, plan, self.gain.note(), start)
            yield stages
            self._hear(Heard(stages.extras, len(stages.extras)))

    def _refuse_divergence(self) -> None:
        size = length(slab.tracker for slab in self._slabs)
        if len(self._first_lengths) < 8:
            self._first_lengths.append(size)
        elif size > 100 * max(self._first_lengths) > 0:
            self.failure = ValueError(
                "LBFGS diverges, since the ranks' losses differ too much in curvature: its "
                "gradients have grown a hundredfold; use algorithm='gradient_allreduce'"
            )

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        return {
            "place": place_in(self._gossip.group),
            "epoch": self._exchange.epoch.number,
            "idle": self._usage.of(parameters),
            "gain": self.gain.state_dict(),
            **self._state.state_dict(parameters),
        }

    def load_state_dict(self, saved: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        """Call this only on a new `DriftCorrection`."""
        self._usage.others = dict(zip(parameters, saved["idle"], strict=False))
        self._exchange.epoch.number = saved["epoch"]
        if "gain" in saved:
            self.gain.load_state_dict(saved["gain"])
        # Programs written for DDP give all ranks one rank's state, and resume at any size.
        if saved["place"] != place_in(self._gossip.group):
            self._exchange.epoch.number += 1
        else:
            self._state.load_state_dict(saved, parameters)
