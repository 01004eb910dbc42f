"""Operations of all ranks. If one rank's call differs, all raise `MismatchError`."""

from typing import SupportsIndex, TypeVar

from bluefog._arguments import as_index
from bluefog._group.base import GroupState
from bluefog._group.calls import Mode, Plan, blocking, nonblocking
from bluefog._native import Operation

T = TypeVar("T")


class Collectives(GroupState):
    def _allreduce(
        self,
        mode: Mode,
        /,
        tensor: T,
        average: bool = True,
        is_hierarchical_local: bool = False,
        name: str | None = None,
    ) -> Plan[T]:
        """The mean of all ranks' tensors. Every rank gets the same bits.

        Args:
            tensor: All ranks give the same dtype and shape.
            average: If false, the sum. Integers can only be summed.
            is_hierarchical_local: If true, over the ranks of each machine.
            name: Named calls match by name, in whatever order the ranks start them.
        """
        # Horovod takes a name in third place, and None for the mean. Neither may pass for a flag.
        for flag in average, is_hierarchical_local:
            if isinstance(flag, str):
                raise TypeError(
                    f"expected True or False, not {flag!r}; pass a name as name={flag!r}"
                )
        if average is None:
            raise TypeError("average must be True for the mean or False for the sum, not None")
        views, finish = mode.operands(self.job, tensor)
        machines = self.machines if is_hierarchical_local else None
        return Operation.allreduce(views, bool(average), machines), name, finish

    def _allgather(self, mode: Mode, /, tensor: T, name: str | None = None) -> Plan[T]:
        """All ranks' tensors joined on dimension 0, where they may differ. A scalar is one row."""
        view, finish = mode.gathered(self.job, tensor)
        return Operation.allgather(view), name, finish

    def _broadcast(
        self, mode: Mode, /, tensor: T, root_rank: SupportsIndex, name: str | None = None
    ) -> Plan[T]:
        """The tensor of `root_rank`, in any dtype. All ranks give the same dtype and shape."""
        root = as_index(root_rank, self.size, "root_rank")
        views, finish = mode.operands(self.job, tensor)
        return Operation.broadcast(views, root), name, finish

    allreduce = blocking(_allreduce)
    allreduce_ = blocking(_allreduce, in_place=True)
    allreduce_nonblocking = nonblocking(_allreduce)
    allreduce_nonblocking_ = nonblocking(_allreduce, in_place=True)
    allgather = blocking(_allgather)
    allgather_nonblocking = nonblocking(_allgather)
    broadcast = blocking(_broadcast)
    broadcast_ = blocking(_broadcast, in_place=True)
    broadcast_nonblocking = nonblocking(_broadcast)
    broadcast_nonblocking_ = nonblocking(_broadcast, in_place=True)

    def barrier(self) -> None:
        """Wait for all ranks. On return, every rank's earlier blocking calls have taken effect."""
        try:
            for window in self.windows.values():
                if window.tensor is not None:
                    window.publish(self.job)
        finally:
            self.job.run(Operation.barrier(), None)
        if self.timeline:
            self.timeline.flush()
        self.update_view()
