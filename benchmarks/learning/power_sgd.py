"""PowerSGD, arXiv 1905.13727, as a baseline that `simulate` can run. DDP's hook needs processes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bluefog.torch.algorithms import Algorithm, Needs, Step

#: The first gradients are averaged exactly, as they are by DDP's hook.
_EXACT_STEPS = 2


@dataclass
class PowerSGD(Algorithm):
    """Averages each matrix's gradient as a product P Q of low rank, in two allreduces. What that
    leaves out is added to the next gradient. Vectors travel exactly."""

    rank: int

    needs = Needs.NOTHING
    uses_topology = False

    def begin(self, step: Step) -> None:
        random = torch.Generator().manual_seed(0)
        matrices = [x for x in step.parameters() if x.dim() == 2]
        self._qs = [torch.randn(x.shape[1], self.rank, generator=random) for x in matrices]

    def step(self, step: Step) -> None:
        pairs = zip(step.parameters(), step.state("error"), strict=True)
        held = [(x.grad, error) for x, error in pairs if x.grad is not None]
        if step.round < _EXACT_STEPS:
            step.average("gradients", [g for g, _ in held])
        else:
            vectors = [g for g, _ in held if g.dim() != 2]
            self._average(step, vectors, [(g, error) for g, error in held if g.dim() == 2])
        step.adapt()

    def _average(
        self, step: Step, vectors: list[Tensor], matrices: list[tuple[Tensor, Tensor]]
    ) -> None:
        sums = [error.add_(g) for g, error in matrices]
        ps = [m @ q for m, q in zip(sums, self._qs, strict=True)]
        step.average("p", ps + vectors)
        ps = [torch.linalg.qr(p).Q for p in ps]
        self._qs = [m.T @ p for m, p in zip(sums, ps, strict=True)]
        step.average("q", self._qs)
        for (g, error), p, q in zip(matrices, ps, self._qs, strict=True):
            error.sub_(g.copy_(p @ q.T))
