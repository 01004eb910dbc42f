"""Quasi-global momentum, which follows the mixed parameters rather than one rank's gradients."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch.optim import SGD

from bluefog._arguments import as_number
from bluefog._gossip.needs import Drift
from bluefog.topology import Schedule
from bluefog.torch._step.step import Step
from bluefog.torch.algorithms._base import Algorithm
from bluefog.torch.compression import Cast

#: How many rounds `_swings` simulates.
_ROUNDS = 2000


def _swings(schedule: Schedule, beta: float, mu: float) -> bool:
    """Whether ranks that start apart move further apart, even with no gradients."""
    x = np.random.default_rng(0).standard_normal(schedule.size)
    m, first = np.zeros_like(x), np.ptp(x)
    matrix = lru_cache(32)(schedule.matrix)
    for round in range(_ROUNDS):
        mixed = matrix(round % (schedule.period or _ROUNDS)) @ (x - beta * m)
        x, m = mixed, mu * m + (1 - mu) * (x - mixed)
    return not np.ptp(x) < 10 * first


@dataclass
class QuasiGlobalMomentum(Algorithm):
    """x' = W (x - lr (g + beta m)); m <- mu m + (1 - mu) (x - x') / lr. arXiv 2102.04761.

    Over SGD, m takes the place of SGD's own momentum, in Nesterov's form if SGD has that. Any other
    optimizer's step stands for lr g, times 1 - beta so that steady steps keep their length.

    Args:
        beta: By default SGD's momentum, or 0.9 if it has none. Around any other optimizer 0.5,
            since this momentum then comes on top of the optimizer's own.
        mu: By default beta.
    """

    beta: float | None = None
    mu: float | None = None

    #: CHOCO mixes with a lag, and momentum on top of that makes the ranks diverge.
    compressions = (Cast,)
    only_mixes = True
    drift = Drift.IF_ADAPTIVE

    def __post_init__(self) -> None:
        self.beta = None if self.beta is None else as_number("beta", self.beta, "[0, 1)")
        self.mu = None if self.mu is None else as_number("mu", self.mu, "[0, 1)")

    def check(self, step: Step) -> None:
        is_sgd = isinstance(step.optimizer, SGD)
        factors = {self._factors(group, is_sgd)[1:] for group in step.optimizer.param_groups}
        if not step.topology.is_symmetric and any(_swings(step.topology, *f) for f in factors):
            raise ValueError(
                f"quasi-global momentum diverges on {step.topology!r}, which is directed and mixes "
                "slowly; use a symmetric schedule such as base_k(n)"
            )

    def _factors(self, group: dict[str, Any], is_sgd: bool) -> tuple[float, float, float]:
        """The factor of the inner step, the factor of m, and mu, for one parameter group."""
        beta = self.beta
        if beta is None:
            beta = (group["momentum"] or 0.9) if is_sgd else 0.5
        mu = beta if self.mu is None else self.mu
        if not is_sgd:
            return 1 - beta, beta, mu
        return (1 + beta, beta * beta, mu) if group["nesterov"] else (1, beta, mu)

    def step(self, step: Step) -> None:
        step.evaluate()
        groups, is_sgd = step.param_groups(), isinstance(step.optimizer, SGD)
        factors = {x: self._factors(group, is_sgd) for group in groups for x in group["params"]}
        # Here m stands for lr m.
        rows = zip(step.parameters(), step.strides("momentum"), step.learning_rates(), strict=True)
        held = [
            (x, x.to(m.dtype, copy=True), m, rate, *factors[x])
            for x, m, rate in rows
            if x in factors
        ]
        silenced = [(group, group["momentum"]) for group in groups if is_sgd]
        try:
            for group, _ in silenced:
                group["momentum"] = 0
            step.adapt()
        finally:
            for group, momentum in silenced:
                group["momentum"] = momentum
        for x, start, m, rate, of_step, of_momentum, _ in held:
            wanted = start.lerp(x.to(m.dtype), of_step).sub_(m, alpha=rate and of_momentum)
            x.copy_(wanted)
            # So that m also takes in steps that are too short for x's dtype.
            start.sub_(wanted.sub_(x))
        step.combine()
        for x, start, m, rate, _, _, mu in held:
            if rate:
                m.mul_(mu).add_(start.sub_(x), alpha=1 - mu)
