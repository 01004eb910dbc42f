"""Operations between neighbours. A rank waits only for the ranks on its own edges."""

from collections.abc import Iterable
from functools import partial
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from bluefog._arguments import as_index, as_ranks, as_weight
from bluefog._group.base import CountedEdges, GroupState
from bluefog._group.calls import Mode, Plan, blocking, nonblocking
from bluefog._group.neighbourhood import Side, WeightMap
from bluefog._native import Operation

T = TypeVar("T")


def _dynamic_edges(src: str, dst: str, group: GroupState, given: dict[str, Any]) -> CountedEdges:
    # The peers count a call as dynamic even if this rank has misspelt its destinations.
    is_dynamic = any(key.startswith("dst_") and it is not None for key, it in given.items())
    return (given.get(src), given.get(dst)) if group.per_edge and is_dynamic else None


weighted_edges = partial(_dynamic_edges, "src_weights", "dst_weights")
listed_edges = partial(_dynamic_edges, "src_ranks", "dst_ranks")


def pair_edges(group: GroupState, given: dict[str, Any]) -> CountedEdges:
    target = [given.get("target_rank")]
    return target, target


class Neighbors(GroupState):
    def _neighbor_allreduce(
        self,
        mode: Mode,
        /,
        tensor: T,
        *,
        self_weight: SupportsFloat | None = None,
        src_weights: WeightMap | None = None,
        dst_weights: Side | None = None,
        enable_topo_check: bool = True,
        name: str | None = None,
    ) -> Plan[T]:
        """The weighted sum of this rank's tensor and its in-neighbours'.

        Rank i gets `self_weight * x_i + sum(src_weights[j] * dst_weights_of_j[i] * x_j)`. With no
        weights the static graph decides. A rank waits only for the ranks on its edges.

        Args:
            tensor: Any floating-point tensor. All ranks give the same dtype and shape.
            self_weight: The weight of this rank's tensor. It goes together with `src_weights`.
            src_weights: The weight for each rank to receive from. Without `dst_weights` these are
                some or all of the in-neighbours in the static graph.
            dst_weights: The ranks to send to, as a list or with a factor for each. This makes the
                call dynamic: both sides may then name any ranks, or none.
            enable_topo_check: Has no effect, since edges are always checked.
            name: Named calls match by name, in whatever order the ranks start them.

        Raises:
            MismatchError: If the other end of an edge disagrees about the edge or the tensor.
        """
        weights = self.topology.weights(self_weight, src_weights, dst_weights)
        views, finish = mode.operands(self.job, tensor)
        per_edge = self.per_edge and dst_weights is not None
        return Operation.neighbor_allreduce(views, weights, per_edge), name, finish

    def _hierarchical_neighbor_allreduce(
        self,
        mode: Mode,
        /,
        tensor: T,
        *,
        self_weight: SupportsFloat | None = None,
        src_machine_weights: WeightMap | None = None,
        dst_machine_weights: Side | None = None,
        enable_topo_check: bool = False,
        name: str | None = None,
    ) -> Plan[T]:
        """The mean inside each machine, mixed between machines as `neighbor_allreduce` mixes ranks.

        All ranks of a machine pass the same weights, and get the same result. Machines may hold
        different numbers of ranks; each counts once.

        Raises:
            RuntimeError: If the call is not dynamic and `set_machine_topology` has not been called.
        """
        weights = self.machine_weights(self_weight, src_machine_weights, dst_machine_weights)
        views, finish = mode.operands(self.job, tensor)
        return (
            Operation.hierarchical_neighbor_allreduce(views, weights, self.machines),
            name,
            finish,
        )

    def _neighbor_allgather(
        self,
        mode: Mode,
        /,
        tensor: T,
        *,
        src_ranks: Iterable[SupportsIndex] | None = None,
        dst_ranks: Iterable[SupportsIndex] | None = None,
        enable_topo_check: bool = True,
        name: str | None = None,
    ) -> Plan[T]:
        """The in-neighbours' tensors, joined on dimension 0, in which they may differ.

        Args:
            tensor: A tensor of any dtype. A scalar counts as one row.
            src_ranks: The ranks to receive from, in the order of the result. By default
                `in_neighbor_ranks()`.
            dst_ranks: The ranks to send to. Give both lists or neither.
            enable_topo_check: Has no effect, since edges are always checked.
            name: As for `neighbor_allreduce`.
        """
        if src_ranks is None and dst_ranks is None:
            sources, destinations = self.topology.in_neighbours, self.topology.out_neighbours
        elif src_ranks is None or dst_ranks is None:
            raise ValueError("src_ranks and dst_ranks go together: give both or neither")
        else:
            sources = as_ranks(src_ranks, self.size, "src_ranks")
            destinations = as_ranks(dst_ranks, self.size, "dst_ranks")
        view, finish = mode.gathered(self.job, tensor)
        per_edge = self.per_edge and dst_ranks is not None
        return Operation.neighbor_allgather(view, sources, destinations, per_edge), name, finish

    def _pair_gossip(
        self,
        mode: Mode,
        /,
        tensor: T,
        target_rank: SupportsIndex,
        self_weight: SupportsFloat | None = None,
        pair_weight: SupportsFloat | None = None,
        name: str | None = None,
    ) -> Plan[T]:
        """`self_weight * tensor + pair_weight * the target's tensor`; by default their mean.

        Only the two ranks call it, and their calls match in order.
        """
        if self_weight is None and pair_weight is None:
            self_weight = pair_weight = 0.5
        elif self_weight is None or pair_weight is None:
            raise ValueError("self_weight and pair_weight go together: give both or neither")
        peer = as_index(target_rank, self.size, "target_rank")
        own, other = as_weight(self_weight, "self_weight"), as_weight(pair_weight, "pair_weight")
        views, finish = mode.operands(self.job, tensor)
        return Operation.pair_gossip(views, peer, own, other), name, finish

    neighbor_allreduce = blocking(_neighbor_allreduce, edges=weighted_edges)
    neighbor_allreduce_ = blocking(_neighbor_allreduce, True, weighted_edges)
    neighbor_allreduce_nonblocking = nonblocking(_neighbor_allreduce, edges=weighted_edges)
    neighbor_allreduce_nonblocking_ = nonblocking(_neighbor_allreduce, True, weighted_edges)
    hierarchical_neighbor_allreduce = blocking(_hierarchical_neighbor_allreduce)
    hierarchical_neighbor_allreduce_nonblocking = nonblocking(_hierarchical_neighbor_allreduce)
    neighbor_allgather = blocking(_neighbor_allgather, edges=listed_edges)
    neighbor_allgather_nonblocking = nonblocking(_neighbor_allgather, edges=listed_edges)
    pair_gossip = blocking(_pair_gossip, edges=pair_edges)
    pair_gossip_nonblocking = nonblocking(_pair_gossip, edges=pair_edges)
