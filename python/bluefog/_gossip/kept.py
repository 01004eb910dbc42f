"""The tensors that an algorithm keeps from step to step, such as a momentum for each parameter."""

from collections.abc import Callable, Sequence
from typing import Any

from bluefog._gossip.buckets import Tensor, refuse_overlaps
from bluefog._tensors.adapter import Adapter


class KeptState:
    """State tensors, looked up by a name and an *owner*: the parameter that each belongs to. An
    owner that is left out for a while, such as a frozen parameter, keeps its state."""

    def __init__(self, adapter: Adapter[Tensor]) -> None:
        self._adapter = adapter
        #: By name and the owner's id. Each owner is held too, so that its id is not reused.
        self._tensors: dict[str, dict[int, tuple[Tensor, Tensor]]] = {}
        #: For `follow_rates`: each owner's latest learning rate.
        self._rates: dict[str, dict[int, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def names(self) -> list[str]:
        return list(self._tensors)

    def covers(self, name: str, owners: Sequence[Tensor]) -> bool:
        return all(map(self._tensors.get(name, {}).__contains__, map(id, owners)))

    def items(self, name: str) -> list[tuple[Tensor, Tensor]]:
        """Each owner, and its tensor."""
        return list(self._tensors.get(name, {}).values())

    def find(self, name: str, owner: Tensor) -> Tensor | None:
        """The owner's tensor, or None if it has none or its shape has changed."""
        entry = self._tensors.get(name, {}).get(id(owner))
        return entry[1] if entry and entry[1].shape == owner.shape else None

    def put(self, name: str, owner: Tensor, tensor: Tensor) -> None:
        self._tensors.setdefault(name, {})[id(owner)] = owner, tensor

    def forget(self, name: str, owner: Tensor | None = None) -> None:
        """By default for all owners."""
        if owner is None:
            self._tensors.pop(name, None)
        else:
            del self._tensors[name][id(owner)]

    def get(
        self, name: str, owners: Sequence[Tensor], start: Callable[[Tensor], Tensor], precise: bool
    ) -> list[Tensor]:
        """Each owner's tensor, moved to its device and dtype. `start` makes the missing ones."""
        kept = self._tensors.setdefault(name, {})
        if not self.covers(name, owners):
            refuse_overlaps(self._adapter, owners)
        for owner in owners:
            tensor = start(owner) if (found := self.find(name, owner)) is None else found
            kept[id(owner)] = owner, self._adapter.converted(tensor, owner, precise)
        return [kept[id(owner)][1] for owner in owners]

    def follow_rates(self, name: str, owners: Sequence[Tensor], rates: Sequence[float]) -> None:
        """Scale each tensor down by the fall in its learning rate. A rate of 0 is ignored."""
        last = self._rates.setdefault(name, {})
        for key, rate in zip(map(id, owners), rates, strict=True):
            if 0 < rate < last.get(key, 0):
                tensor = self._tensors[name][key][1]
                tensor *= rate / last[key]
            last[key] = rate or last.get(key, 0.0)

    def state_dict(self, owners: Sequence[Tensor]) -> dict[str, Any]:
        """The state, keyed by each owner's position in `owners`."""
        keys = list(enumerate(map(id, owners)))
        return {
            "tensors": {
                name: {index: kept[key][1] for index, key in keys if key in kept}
                for name, kept in sorted(self._tensors.items())
            },
            "rates": {
                name: {index: rates[key] for index, key in keys if key in rates}
                for name, rates in sorted(self._rates.items())
            },
        }

    def load_state_dict(self, state: dict[str, Any], owners: Sequence[Tensor]) -> None:
        """Call this only on an empty `KeptState`."""
        for name, saved in state["tensors"].items():
            self._tensors[name] = {}
            for index, tensor in saved.items():
                owner = owners[index] if index < len(owners) else None
                if owner is None or (copy := self._adapter.restored(tensor, owner)) is None:
                    here = "which is missing" if owner is None else f"not {list(owner.shape)}"
                    raise ValueError(
                        f"the algorithm's {name!r} has shape {list(tensor.shape)} for parameter "
                        f"{index}, {here}"
                    )
                self.put(name, owner, copy)
        for name, saved in state["rates"].items():
            self._rates[name] = {id(it): saved[i] for i, it in enumerate(owners) if i in saved}
