"""Bluefog's optimizers, each a `GossipOptimizer` that follows the static graph by default.

Each takes a `torch.optim` optimizer and a model or list of models. For
`num_steps_per_communication`, see `GossipOptimizer`.
"""

from torch.optim import Optimizer

from bluefog._gossip.routing_options import CommunicationType, not_a_communication_type
from bluefog.compat.spellings import MACHINE_SPELLINGS, RANK_SPELLINGS, old_attribute
from bluefog.torch._optimizer.wrapper import GossipOptimizer
from bluefog.torch._step.parameter_set import Models
from bluefog.torch.algorithms import Algorithm, PullGet, PushSum, WinPut

__all__ = [
    "CommunicationType",
    "DistributedAdaptThenCombineOptimizer",
    "DistributedAdaptWithCombineOptimizer",
    "DistributedAllreduceOptimizer",
    "DistributedGradientAllreduceOptimizer",
    "DistributedHierarchicalNeighborAllreduceOptimizer",
    "DistributedNeighborAllreduceOptimizer",
    "DistributedPullGetOptimizer",
    "DistributedPushSumOptimizer",
    "DistributedWinPutOptimizer",
    "GossipOptimizer",
]

_NEIGHBOURS = CommunicationType.neighbor_allreduce

for _old, _new in (RANK_SPELLINGS | MACHINE_SPELLINGS).items():
    setattr(GossipOptimizer, _old, old_attribute(_old, _new))


class _Wrapper(GossipOptimizer):
    """As `GossipOptimizer`, but built by each rank alone, and with any weights."""

    _is_checked = False

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        algorithm: str | Algorithm,
        passes: int,
        kind: CommunicationType = _NEIGHBOURS,
    ) -> None:
        if not isinstance(kind, CommunicationType):
            raise not_a_communication_type(kind)
        if isinstance(algorithm, WinPut | PullGet):
            algorithm.takes_factors = True
        if isinstance(algorithm, WinPut | PullGet | PushSum):
            algorithm.mixes_first = True
        super().__init__(
            optimizer,
            model,
            algorithm=algorithm,
            num_steps_per_communication=passes,
            drift_correction=False,
            broadcast=False,
        )
        self.communication_type = kind


def DistributedAdaptThenCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = _NEIGHBOURS,
    num_steps_per_communication: int = 1,
) -> GossipOptimizer:
    """The inner step; then x <- W x."""
    return _Wrapper(
        optimizer, model, "adapt_then_combine", num_steps_per_communication, communication_type
    )


def DistributedAdaptWithCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = _NEIGHBOURS,
    num_steps_per_communication: int = 1,
) -> GossipOptimizer:
    """The gradient at x; x <- W x, overlapped with forward and backward; then the inner step."""
    return _Wrapper(
        optimizer, model, "adapt_with_combine", num_steps_per_communication, communication_type
    )


def DistributedNeighborAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> GossipOptimizer:
    """Adapt-with-combine between neighbours."""
    return _Wrapper(optimizer, model, "adapt_with_combine", num_steps_per_communication)


def DistributedAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> GossipOptimizer:
    """Adapt-with-combine over all ranks."""
    return _Wrapper(
        optimizer,
        model,
        "adapt_with_combine",
        num_steps_per_communication,
        CommunicationType.allreduce,
    )


def DistributedHierarchicalNeighborAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> GossipOptimizer:
    """Adapt-with-combine between machines."""
    kind = CommunicationType.hierarchical_neighbor_allreduce
    return _Wrapper(optimizer, model, "adapt_with_combine", num_steps_per_communication, kind)


def DistributedGradientAllreduceOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> GossipOptimizer:
    """The mean of the gradients, overlapped with backward; then the inner step."""
    return _Wrapper(optimizer, model, "gradient_allreduce", num_steps_per_communication)


def DistributedWinPutOptimizer(
    optimizer: Optimizer,
    model: Models,
    num_steps_per_communication: int = 1,
    window_prefix: str | None = None,
) -> GossipOptimizer:
    """Put x; mix with whatever has arrived; then the inner step. It waits for no one."""
    return _Wrapper(optimizer, model, WinPut(window_prefix), num_steps_per_communication)


def DistributedPullGetOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> GossipOptimizer:
    """Get the neighbours' x; mix; then the inner step. It waits for no one."""
    return _Wrapper(optimizer, model, PullGet(), num_steps_per_communication)


def DistributedPushSumOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> GossipOptimizer:
    """One round of push-sum on x; then the inner step. It waits for no one."""
    return _Wrapper(optimizer, model, PushSum(), num_steps_per_communication)
