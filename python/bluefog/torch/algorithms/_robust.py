"""Clipped gossip, which bounds the harm that a peer with bad values can do."""

import math
from dataclasses import dataclass

from bluefog._arguments import as_count, as_number
from bluefog._caller import warn
from bluefog._gossip.needs import Drift, Needs
from bluefog.topology import Schedule, symmetric_exponential
from bluefog.torch._step.step import Step
from bluefog.torch._tensors.norms import length
from bluefog.torch.algorithms._base import Algorithm
from bluefog.torch.compression import Cast


@dataclass
class ClippedGossip(Algorithm):
    """p = adapt(x); x <- p + sum_j W[i, j] clip(p_j - p), where clip shortens a difference of whole
    models to `radius`. A neighbour whose model is not finite is left out. arXiv 2202.01545.

    Args:
        radius: By default, the distance to the farthest neighbour after ignoring the `attackers`
            farthest ones, or half of the neighbours if that is fewer.
        attackers: The most bad peers among one rank's neighbours.
    """

    radius: float | None = None
    attackers: int = 1

    needs = Algorithm.needs | Needs.SYMMETRIC | Needs.DOUBLY_STOCHASTIC
    compressions = (Cast,)
    #: A bad peer could steer the gradients through drift correction.
    drift = Drift.IMPOSSIBLE

    def __post_init__(self) -> None:
        self.radius = None if self.radius is None else as_number("radius", self.radius, "(0, inf]")
        self.attackers = as_count("attackers", self.attackers, least=0)

    def default_topology(self, size: int) -> Schedule:
        return symmetric_exponential(size, base=2)

    def check(self, step: Step) -> None:
        step.refuse_overlaps()
        degree, others = step.topology.degree, step.topology.size - 1
        enough = 2 * self.attackers + (degree < others)
        if self.radius is None and others and degree < enough:
            warn(
                f"with attackers={self.attackers} and a degree of {degree}, clipped gossip cannot "
                "tell a bad peer from one with other data; give a radius, or a denser graph"
            )

    def step(self, step: Step) -> None:
        step.adapt()
        xs, drained = step.parameters(), step.draining_ranks()
        neighbours = [
            (it, length(it.tensors)) for it in step.differences() if it.rank not in drained
        ]
        distances = sorted((distance for _, distance in neighbours), reverse=True)
        trusted = distances[min(self.attackers, len(distances) // 2) :]
        radius = self.radius or max(trusted, default=0)
        for (_, weight, differences), distance in neighbours:
            if 0 < distance < math.inf:
                for x, difference in zip(xs, differences, strict=True):
                    x.add_(difference, alpha=weight * min(1, radius / distance))
