"""Brings the optimizers back in step after `join`, since the ranks have taken different numbers."""

from typing import TypeAlias

from bluefog._api.membership import reunions
from bluefog._api.objects import gather_by_rank
from bluefog._api.parameters import broadcast_parameters
from bluefog._session import current
from bluefog.errors import PeerLostError
from bluefog.torch._optimizer import GossipOptimizer, wrappers
from bluefog.torch.utility import broadcast_optimizer_state

#: By an optimizer's name: its exchanges so far, and its passes since the last.
Places: TypeAlias = dict[str, tuple[int, int]]


def _copy_from_furthest(optimizer: GossipOptimizer, places: dict[int, tuple[int, int]]) -> None:
    """If that rank dies meanwhile, the next furthest gives its own."""
    while True:
        root = max(places, key=places.__getitem__)
        try:
            broadcast_parameters(optimizer._trainable(), root)
            return broadcast_optimizer_state(optimizer, root)
        except PeerLostError:
            if not current().survives or root in (living := gather_by_rank(None)):
                raise
            places = {rank: places[rank] for rank in living}


class Optimizers:
    """See `Reunion`."""

    def describe(self) -> Places:
        # One that is garbage must not be collected once the others count on it.
        self._held = {each._name: each for each in wrappers}
        return {name: (each._round, each._passes) for name, each in self._held.items()}

    def restore(self, descriptions: dict[int, Places]) -> None:
        own, self._held = self._held, {}
        for name in sorted(set(own).intersection(*descriptions.values())):
            optimizer = own[name]
            places = {rank: theirs[name] for rank, theirs in descriptions.items()}
            optimizer._rewind()
            if len(set(places.values())) > 1:
                optimizer._algorithm.after_join(optimizer._current)
                if optimizer._algorithm.keeps_replicas:
                    _copy_from_furthest(optimizer, places)
            optimizer._round, optimizer._passes = max(places.values())


reunions["optimizers"] = Optimizers()
