"""Drift correction of a torch optimizer's gradients. `bluefog._gossip.drift` has the exchange."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from bluefog._gossip.drift import BLOCK, BOOST, RATE, UNUSED, Blocks, DriftExchange
from bluefog._gossip.epoch import place_in
from bluefog._gossip.gossip import Gossip
from bluefog._gossip.kept import KeptState
from bluefog.errors import DeviceError
from bluefog.torch._step.gain import Gain, sample
from bluefog.torch._step.slopes import Slopes
from bluefog.torch._tensors.norms import length
from bluefog.torch._tensors.private_api import foreach_add, is_view


def _forms(parameters: Sequence[Tensor]) -> list[object]:
    return [(id(p), p.device, p.dtype, p.shape) for p in parameters]


class _Slab:
    """The trackers and corrections of the parameters of one device and precision, in two arrays.
    Each parameter starts a new block, so that it shares no 4-bit scale with another."""

    def __init__(self, parameters: list[Tensor], dtype: torch.dtype, state: KeptState) -> None:
        self.parameters = parameters
        self._sizes = [p.numel() * (1 + p.is_complex()) for p in parameters]
        self._rows = [-(-size // BLOCK) for size in self._sizes]
        with torch.inference_mode(False):
            shape, device = (sum(self._rows), BLOCK), parameters[0].device
            self.tracker, self.correction = (
                torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)
            )
        self.trackers = self._adopt(state, "tracker", self.tracker)
        self._adopt(state, "correction", self.correction)

    def _adopt(self, state: KeptState, name: str, blocks: Tensor) -> dict[Tensor, Tensor]:
        """Move the tensors that are kept under this name into the blocks."""
        views = self.views(blocks)
        for p, view in views.items():
            if (kept := state.find(name, p)) is not None:
                view.copy_(kept)
            state.put(name, p, view)
        return views

    def views(self, blocks: Tensor) -> dict[Tensor, Tensor]:
        """Each parameter's part."""
        views, start = {}, 0
        for p, size, rows in zip(self.parameters, self._sizes, self._rows, strict=True):
            part = blocks.as_strided([size], [1], start)
            views[p] = (part.view(part.dtype.to_complex()) if p.is_complex() else part).view(
                p.shape
            )
            start += rows * BLOCK
        return views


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
        #: See `DriftExchange.run`.
        self._idle: dict[Tensor, int] = {}
        self._slabs: list[_Slab] = []
        self._forms: list[object] | None = None

    def _arrange(self, parameters: Sequence[Tensor]) -> None:
        if self._forms == (forms := _forms(parameters)):
            return
        kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for p in parameters:
            dtype = torch.promote_types(p.dtype.to_real(), torch.float32)
            kinds.setdefault((p.device, dtype), []).append(p)
        self._slabs = [_Slab(held, dtype, self._state) for (_, dtype), held in kinds.items()]
        self._forms = forms
        # A view would keep the whole of its old block alive.
        for name in ("tracker", "correction"):
            for p, kept in self._left_out(name):
                self._state.put(name, p, kept.clone() if is_view(kept) else kept)

    def _left_out(self, name: str) -> list[tuple[Tensor, Tensor]]:
        """The parameters that are frozen at present, each with its state."""
        arranged = {p for slab in self._slabs for p in slab.parameters}
        return [(p, kept) for p, kept in self._state.items(name) if p not in arranged]

    def slopes(self, parameters: list[Tensor], share: float, exchanges: bool) -> Slopes:
        """Update the trackers from the gradients, and return what to add to each gradient.

        Args:
            parameters: Those that the inner optimizer is training.
            share: The part of the passes between two exchanges that these gradients stand for.
            exchanges: Whether to exchange the trackers.
        """
        self._arrange(parameters)
        # Between local steps the ranks part, and longer steps would take them further apart.
        gauged = self._slabs if self.gain.applies and exchanges and share >= 1 else []
        probe = max((sample(slab.tracker) for slab in gauged), key=len, default=None)
        faded = None if probe is None else probe * (1 - RATE)
        if 0 < share < 1:
            self.gain.reset()
        if share:
            self._track(1 - (1 - RATE) ** min(share, 1))
        blocks = [Blocks(s.tracker, s.correction, torch.empty_like(s.tracker)) for s in self._slabs]
        has_changed = exchanges and self._try_exchange(parameters, blocks)
        if probe is not None and faded is not None:
            # The mixed tracker is the running mean of what the inner optimizer gets.
            self.gain.see(probe - faded)
        slopes: Slopes = {}
        for slab, (_, correction, change) in zip(self._slabs, blocks, strict=True):
            if has_changed:
                torch.add(correction, change, alpha=0 if self._minimizes else BOOST, out=change)
            else:
                change.copy_(correction)
            slopes |= slab.views(change)
        # Leave out parameters that no rank uses: a zero gradient would still apply weight decay.
        return {p: slope for p, slope in slopes.items() if self._idle.get(p, UNUSED) < UNUSED}

    def _track(self, rate: float) -> None:
        for slab in self._slabs:
            slab.tracker.lerp_(slab.correction, rate)
            if used := [p for p in slab.parameters if p.grad is not None]:
                gradients: list[Any] = [p.grad for p in used]
                foreach_add([slab.trackers[p] for p in used], gradients, alpha=rate)
                self._idle |= dict.fromkeys(used, 0)

    def _try_exchange(self, parameters: list[Tensor], blocks: list[Blocks]) -> bool:
        idle = np.array([self._idle.get(p, UNUSED) for p in parameters], np.uint8)
        epoch = self._exchange.epoch.number
        try:
            heard = self._exchange.run(self._gossip, blocks, idle, self.gain.note())
        except (TypeError, ValueError, DeviceError) as error:
            self.failure = error
            return False
        finally:
            if self._exchange.epoch.number != epoch:
                for p, _ in self._left_out("correction"):
                    self._state.forget("correction", p)
        self._idle.update(zip(parameters, idle.tolist(), strict=True))
        others = self._gossip.group.size - len(self._gossip.group.view.lost) - 1
        self.gain.hear(heard.extras, heard.others / others if others else 1)
        if self._minimizes:
            self._refuse_divergence()
        return True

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
            "idle": [self._idle.get(p, UNUSED) for p in parameters],
            "gain": self.gain.state_dict(),
            **self._state.state_dict(parameters),
        }

    def load_state_dict(self, saved: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        """Call this only on a new `DriftCorrection`."""
        self._idle = dict(zip(parameters, saved["idle"], strict=False))
        self._exchange.epoch.number = saved["epoch"]
        if "gain" in saved:
            self.gain.load_state_dict(saved["gain"])
        # Programs written for DDP give all ranks one rank's state, and resume at any size.
        if saved["place"] != place_in(self._gossip.group):
            self._exchange.epoch.number += 1
        else:
            self._state.load_state_dict(saved, parameters)
