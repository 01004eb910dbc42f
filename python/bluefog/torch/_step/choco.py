"""Mixes the parameters under CHOCO compression. `compression.Choco` describes the method."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from bluefog._native import Codec
from bluefog.torch._step.step import Combiner, Step
from bluefog.torch._tensors.norms import Writes

#: The names of the state: each parameter's public copy h, and the weighted sum of h_j - h.
PUBLIC, PULL = "choco.public", "choco.pull"


class ChocoMix(Combiner):
    def __init__(self, codec: Codec, step_size: float) -> None:
        self._codec, self._step_size, self._writes = codec, step_size, Writes()

    def note_load(self) -> None:
        self._writes = Writes(is_resumed=True)

    @contextmanager
    def around_step(self, step: Step) -> Iterator[None]:
        """If the program has overwritten a parameter, CHOCO would send that change gradually, and
        disturb the model meanwhile. So overwrite the public copy too, and ask for a restart."""
        for x in self._writes.find(step.parameters()):
            if (public := self.gossip.kept.find(PUBLIC, x)) is not None:
                public.copy_(x)
                self.gossip.membership.asks_restart = True
        yield
        self._writes.note(step.parameters())

    def combine(self, step: Step) -> None:
        """Move x along the *pull*, the weighted sum of h_j - h, which each message updates."""
        if not step.communicates:
            return
        xs, gossip = step.parameters(), self.gossip
        if step.has_regrouped() or not step.has_state(PUBLIC):
            # Without this one exact exchange, h would take many rounds to come near x.
            step.forget(PUBLIC, PULL)
            publics, pulls = step.state(PUBLIC, torch.clone), step.state(PULL)
            for difference in gossip.start_swap("exact", publics, None, keep=False).differences():
                for pull, tensor in zip(pulls, difference.tensors, strict=True):
                    pull.add_(tensor, alpha=difference.weight)
        else:
            publics, pulls = step.state(PUBLIC), step.state(PULL)
            with _as_remainders(publics, xs):
                swap = gossip.start_swap("choco", publics, self._codec)
                swap.keep_remainder()
            swap.add_pull(gossip.buckets(PULL, pulls, is_coded=True))
        for x, pull in zip(xs, pulls, strict=True):
            x.add_(pull, alpha=self._step_size)


@contextmanager
def _as_remainders(publics: Sequence[Tensor], xs: Sequence[Tensor]) -> Iterator[None]:
    """In the block each h holds x - h, which spares a copy of the model."""

    def reflect() -> None:
        for public, x in zip(publics, xs, strict=True):
            torch.sub(x, public, out=public)

    reflect()
    try:
        yield
    finally:
        reflect()
