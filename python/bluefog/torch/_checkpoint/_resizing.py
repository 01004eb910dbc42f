"""Loads a checkpoint that a different set of ranks wrote, by averaging the saved models."""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any

from torch import Tensor

from bluefog.torch._checkpoint._collective import CheckpointError, Collective
from bluefog.torch._checkpoint._part import Part, Reader
from bluefog.torch._checkpoint._random import new_seeds
from bluefog.torch._checkpoint._training import (
    Address,
    Layout,
    State,
    Training,
    addressed,
    form,
    spelled,
)
from bluefog.torch._checkpoint._values import Wrapped
from bluefog.torch._optimizer.broadcast import drop_algorithm_state
from bluefog.torch._tensors.contents import as_bytes, checksum, has_mean
from bluefog.torch._tensors.mean import Mean
from bluefog.torch._tensors.shards import describe_shards

#: About how much a rank averages in one round. Summing and sending it takes several times that.
SHARE_BYTES = 16 << 20


def _is_combined(address: Address, value: Any) -> bool:
    """Whether this entry is averaged over the parts. Other entries come from the first part."""
    if str(address[-1]).endswith("_extra_state"):
        return False
    is_dense = isinstance(value, Tensor) and not (value.is_sparse or value.is_meta)
    return is_dense or isinstance(value, Wrapped)


def _tensors(value: Tensor | Wrapped) -> list[Tensor]:
    return list(value.parts.values()) if isinstance(value, Wrapped) else [value]


def _weights(parts: Sequence[Part], addresses: Iterable[Address]) -> dict[Address, float]:
    """Each tensor's total push-sum weight, over all parts and the pending shares in them."""
    totals = dict.fromkeys(addresses, 0.0)
    for part in parts:
        with part.opened() as reader:
            weights = reader.read("weights")
            for address in totals:
                totals[address] += weights.get(address, 1.0)
            for address, _, weight in _shares(reader, totals):
                totals[address] += weight
    return totals


def _shares(reader: Reader, addresses: Container[Address]) -> Iterator[Any]:
    """A part's pending push-sum shares for these tensors, each as (address, values, weight)."""
    for index in takewhile(partial(reader.has, "shares"), count()):
        if reader.read("shares", index, 0) in addresses:
            yield reader.read("shares", index)


def _means(parts: Sequence[Part], likes: dict[Address, Any], attackers: int) -> dict[Address, Any]:
    """The mean of each tensor in `likes`, reading one tensor of one part at a time. A tensor that
    has no mean must be equal in all parts, and gets None."""
    totals = _weights(parts, likes)
    means = {
        address: Mean(like.cpu(), len(parts), totals[address], attackers)
        for address, like in likes.items()
        if isinstance(like, Tensor) and has_mean(like)
    }
    for part in parts:
        with part.opened() as reader:
            weights = reader.read("weights")
            for address, like in likes.items():
                value = reader.read(*address)
                if form(value) != form(like):
                    raise CheckpointError(
                        f"the models have no mean: {spelled(address)} is {form(value)} in "
                        f"{part.path}, but {form(like)} in {parts[0].path}"
                    )
                if address in means:
                    means[address].add(value, weights.get(address, 1.0))
                elif _digest(value) != _digest(like):
                    raise CheckpointError(
                        f"the models have no mean: {spelled(address)} is quantized, and differs "
                        f"between {parts[0].path} and {part.path}"
                    )
            for address, value, weight in _shares(reader, () if attackers else means):
                means[address].add(value, weight)
    # As bytes, since torch cannot unpickle every dtype.
    return dict.fromkeys(likes) | {key: as_bytes(mean.result()) for key, mean in means.items()}


def _digest(value: Tensor | Wrapped) -> object:
    return list(map(checksum, _tensors(value))), isinstance(value, Wrapped) and value.numbers


def _batch(awaited: dict[Address, Any]) -> dict[Address, Any]:
    """The first of these tensors, as many as a rank averages in one round."""
    batch, size = {}, 0
    for address, value in awaited.items():
        if size >= SHARE_BYTES:
            break
        batch[address] = value
        size += sum(tensor.nbytes for tensor in _tensors(value))
    return batch


def _first_state(
    together: Collective, training: Training, parts: dict[int, Part], alike: list[int]
) -> State:
    """The state of the first of the ranks `alike`, with this rank's excluded tensors, seeds and
    perhaps `extra`."""
    first = parts[min(alike)]
    state = training.read(first)
    with first.opened() as reader:
        state["local"] = list(dict.fromkeys([*reader.read("local"), *training.local]))
        state["attackers"] = max(reader.read("attackers"), training.attackers)
        drained = dict(reader.read("joined", gpu=training.gpu))
    if state["local"]:
        # A rank that wrote no part goes on from what it has.
        own = training.read(parts[together.rank]) if together.rank in alike else training.state()
        training.keep_own(state, own, state["local"])
    if together.rank in drained and sorted([*parts, *drained]) == together.ranks:
        state["extra"] = drained[together.rank]
    elif sorted([*parts, *drained]) == together.ranks:
        with parts[together.rank].opened() as reader:
            state["extra"] = reader.read("extra", gpu=training.gpu)
    for record in state["optimizers"]:
        drop_algorithm_state(record["state"])
    random = new_seeds(first.checksum.crc32, together.rank)
    return training.fit(state | {"gradients": {}, "random": random}, first)


def _layouts(parts: dict[int, Part]) -> dict[int, Layout]:
    layouts = {}
    for rank, part in parts.items():
        with part.opened() as reader:
            layouts[rank] = reader.read("layout")
    return layouts


def _ranks_like(own: Layout, layouts: dict[int, Layout]) -> list[int]:
    """The ranks that saved the same shard as this rank holds, of the model of the same group."""
    if ranks := [rank for rank, it in layouts.items() if it == own]:
        return ranks
    first, *others = layouts.values()
    # A single model can start any group, and a single group's model opens without groups.
    if not (first and own) and all(it == first for it in others):
        return list(layouts)
    raise CheckpointError(
        f"the checkpoint has {_described(first)}, but this rank has {_described(own)}, which no "
        "rank has saved; of groups and shards, only the number of replicas can change"
    )


def _described(layout: Layout) -> str:
    groups = sorted({ranks for ranks, _ in layout.values() if ranks})
    shards = describe_shards(place for _, place in layout.values())
    return shards + "".join(f" of the group {list(ranks)}" for ranks in groups[:1])


def _fill(awaited: dict[Address, Any], means: dict[Address, Any]) -> None:
    for address, mean in means.items():
        value = awaited.pop(address)
        if mean is not None and value.numel():
            value.copy_(mean.view(value.dtype).view(value.shape))


def resized_state(together: Collective, training: Training, parts: dict[int, Part]) -> State:
    """Collective. The first part's state, with the mean of the models and new random seeds."""
    layouts = together.each(partial(_layouts, parts))
    alike = together.each(lambda: _ranks_like(training.layout(), layouts))
    state = together.each(partial(_first_state, together, training, parts, alike))
    attackers, layout = state["attackers"], layouts[min(alike)]
    awaited = {
        address: value
        for address, value in addressed(state).items()
        if _is_combined(address, value) and address not in state["local"]
    }

    def average_alone() -> None:
        """The ranks need different means, so each takes its own."""
        while awaited:
            owner = layout.get(next(iter(awaited)))
            batch = _batch({key: it for key, it in awaited.items() if layout.get(key) == owner})
            ranks = [rank for rank, it in layouts.items() if it.get(next(iter(batch))) == owner]
            _fill(awaited, _means([parts[rank] for rank in ranks], batch, attackers))

    if any(layouts.values()):
        together.each(average_alone)
    # If a rank dies, its tensors stay in `awaited`, and others average them in the next round.
    while awaited:
        own = list(awaited.items())[together.ranks.index(together.rank) :: len(together.ranks)]
        share = partial(_means, list(parts.values()), _batch(dict(own)), attackers)
        for means in together.gather(share).values():
            _fill(awaited, means)
    return state
