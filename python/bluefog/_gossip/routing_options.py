"""What a program can assign on an optimizer to choose its edges."""

from enum import Enum
from typing import SupportsFloat

from bluefog._group.neighbourhood import Side, WeightMap


class CommunicationType(Enum):
    """The operation by which an optimizer combines."""

    neighbor_allreduce = "neighbor.allreduce"
    hierarchical_neighbor_allreduce = "hierarchical.neighbor.allreduce"
    allreduce = "allreduce"
    empty = "empty"


class RoutingOptions:
    """The attributes of an optimizer that choose its edges. Assign them before a forward pass.

    The weights mean what they mean to `neighbor_allreduce` and `hierarchical_neighbor_allreduce`.
    While they are None, the optimizer's topology decides.
    """

    communication_type: CommunicationType = CommunicationType.neighbor_allreduce
    self_weight: SupportsFloat | None = None
    src_weights: WeightMap | None = None
    dst_weights: Side | None = None
    src_machine_weights: WeightMap | None = None
    dst_machine_weights: Side | None = None
    #: Has no effect, since edges are always checked.
    enable_topo_check: bool = False
    #: Makes the ranks of an asynchronous algorithm keep in step. All must choose the same.
    force_barrier: bool = False


def not_a_communication_type(value: object) -> TypeError:
    names = ", ".join(kind.name for kind in CommunicationType)
    return TypeError(f"communication_type must be a bf.CommunicationType ({names}), not {value!r}")
