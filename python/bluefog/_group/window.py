"""A window: a tensor that is registered with the engine, and a slot for each in-neighbour."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, SupportsFloat

from bluefog import _native
from bluefog._arguments import as_weight
from bluefog._group.neighbourhood import Edges, Neighbourhood, WeightMap


class Window:
    """One rank's part of a window. `tensor` is None for an optimizer's bucket."""

    def __init__(
        self, name: str, view: _native.View, topology: Neighbourhood, tensor: Any = None
    ) -> None:
        self.native = _native.Window(name, view, topology.in_neighbours)
        self.name, self.view, self.topology, self.tensor = name, view, topology, tensor
        #: How many `with` blocks hold each mutex. The key is `(for_self, neighbour)`.
        self.held: Counter[tuple[bool, int]] = Counter()

    def move_to(self, view: _native.View, job: _native.Job) -> None:
        """Register other memory of the same dtype and shape."""
        if view is not self.view:
            job.run(self.native.move_to(view), None)
            self.view = view

    def publish(self, job: _native.Job) -> None:
        """Copy a GPU tensor to host memory, where neighbours get it. A CPU tensor needs no copy."""
        if self.view.device:
            job.run(self.native.publish(), None)

    def mix(
        self, self_weight: SupportsFloat | None, weights: WeightMap | None, argument: str
    ) -> tuple[float, Edges]:
        """The weights of an update; by default the graph's."""
        if self_weight is None and weights is None:
            return self.topology.own_weight, self.topology.sources
        if self_weight is None or weights is None:
            raise ValueError(f"self_weight and {argument} go together: give both or neither")
        if not isinstance(weights, Mapping):
            raise TypeError(f"{argument} must be a dict from rank to weight, not {weights!r}")
        return as_weight(self_weight, "self_weight"), self.topology.subset(weights, argument, True)
