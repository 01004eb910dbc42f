"""The algorithms of `GossipOptimizer`. Each is a recipe around the user's own optimizer.

In the equations x is a rank's parameters, g its gradient, W the round's weights, and adapt the
inner step.
"""

from collections.abc import Callable
from functools import partial

from bluefog._gossip.needs import Drift, Needs
from bluefog._gossip.swap import Difference
from bluefog.torch._step.step import Step
from bluefog.torch.algorithms._asynchronous import PullGet, PushSum, WinPut
from bluefog.torch.algorithms._base import Algorithm, Change
from bluefog.torch.algorithms._corrected import ExactDiffusion, GradientTracking
from bluefog.torch.algorithms._gossip import (
    AdaptThenCombine,
    AdaptWithCombine,
    DriftCorrected,
    PeriodicGlobalAveraging,
)
from bluefog.torch.algorithms._gradient_allreduce import GradientAllreduce
from bluefog.torch.algorithms._momentum import QuasiGlobalMomentum
from bluefog.torch.algorithms._one_bit import OneBitGossip
from bluefog.torch.algorithms._outer import DiLoCo, NoLoCo
from bluefog.torch.algorithms._push import StochasticGradientPush
from bluefog.torch.algorithms._robust import ClippedGossip

__all__ = [
    "ALGORITHMS",
    "AdaptThenCombine",
    "AdaptWithCombine",
    "Algorithm",
    "Change",
    "ClippedGossip",
    "DiLoCo",
    "Difference",
    "Drift",
    "DriftCorrected",
    "ExactDiffusion",
    "GradientAllreduce",
    "GradientTracking",
    "Needs",
    "NoLoCo",
    "OneBitGossip",
    "PeriodicGlobalAveraging",
    "PullGet",
    "PushSum",
    "QuasiGlobalMomentum",
    "Step",
    "StochasticGradientPush",
    "WinPut",
]

#: The names that `GossipOptimizer(algorithm=...)` takes, each with what makes its algorithm.
ALGORITHMS: dict[str, Callable[[], Algorithm]] = {
    "drift_corrected": DriftCorrected,
    "adapt_then_combine": AdaptThenCombine,
    "adapt_with_combine": AdaptWithCombine,
    "gradient_allreduce": GradientAllreduce,
    "win_put": WinPut,
    "pull_get": PullGet,
    "push_sum": PushSum,
    "exact_diffusion": ExactDiffusion,
    "gradient_tracking": GradientTracking,
    "stochastic_gradient_push": StochasticGradientPush,
    "overlap_gradient_push": partial(StochasticGradientPush, delay=1),
    "quasi_global_momentum": QuasiGlobalMomentum,
    "periodic_global_averaging": PeriodicGlobalAveraging,
    "diloco": DiLoCo,
    "noloco": NoLoCo,
    "one_bit_gossip": OneBitGossip,
    "clipped_gossip": ClippedGossip,
}
