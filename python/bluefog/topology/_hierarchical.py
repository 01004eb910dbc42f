"""Schedules whose nodes are machines."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bluefog.topology._family import Family, family_of, set_family
from bluefog.topology._schedule import Schedule

if TYPE_CHECKING:
    import networkx as nx


class MachineSchedule(Schedule):
    """What `hierarchical` returns."""


def hierarchical(machines: Schedule | nx.Graph) -> Schedule:
    """An optimizer's topology in which the nodes are machines, `machine_size()` of them.

    In each round the ranks of a machine take their mean, and the machines mix those means by the
    given schedule. Each rank carries one shard across, so one model crosses each edge, however many
    ranks a machine has.

    >>> from bluefog.topology import base_k
    >>> hierarchical(base_k(4))
    <Schedule hierarchical(base_k(k=1)): size 4, period 2>
    """
    if not isinstance(machines, Schedule) and not hasattr(machines, "adj"):
        raise TypeError(
            "expected a schedule or graph with a node for each machine, such as "
            f"base_k(bf.machine_size()), not {machines!r}"
        )
    between = machines if isinstance(machines, Schedule) else Schedule.from_graph(machines)
    schedule = MachineSchedule(between.native, f"hierarchical({between._name})")  # noqa: SLF001
    if family := family_of(between):
        name, build = f"hierarchical({family.name})", family.build
        set_family(schedule, Family(name, lambda count: hierarchical(build(count))))
    return schedule
