"""Loads a checkpoint that a different set of ranks wrote, by averaging the saved models."""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any

from torch import Tensor

from bluefog.torch._checkpoint._collective import CheckpointError, Collective
from bluefog.torch._checkpoint._part import Part, Reader
from bluefog.torch._checkpoint._random import new_seeds
from bluefog.torch._checkpoint._training import Address, State, Training, addressed, form, spelled
from bluefog.torch._checkpoint._values import Wrapped
from bluefog.torch._optimizer.broadcast import drop_algorithm_state
from bluefog.torch._tensors.contents import as_bytes, checksum, has_mean
from bluefog.torch._tensors.mean import Mean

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


def _share(together: Collective, awaited: dict[Address, Any]) -> dict[Address, Any]:
    """The tensors that this rank averages in the next round."""
    share, size = {}, 0
    for address in list(awaited)[together.ranks.index(together.rank) :: len(together.ranks)]:
        if size >= SHARE_BYTES:
            break
        share[address] = awaited[address]
        size += sum(tensor.nbytes for tensor in _tensors(awaited[address]))
    return share


def _first_state(together: Collective, training: Training, parts: dict[int, Part]) -> State:
    """The state in the first part, with this rank's excluded tensors, seeds and perhaps `extra`."""
    first = parts[min(parts)]
    state = training.read(first)
    with first.opened() as reader:
        state["local"] = list(dict.fromkeys([*reader.read("local"), *training.local]))
        state["attackers"] = max(reader.read("attackers"), training.attackers)
        drained = dict(reader.read("joined", gpu=training.gpu))
    if state["local"]:
        # A rank that wrote no part goes on from what it has.
        own = training.read(parts[together.rank]) if together.rank in parts else training.state()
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


def _parts_like(parts: dict[int, Part], layout: str) -> dict[int, Part]:
    """The parts that hold the same shard as this rank, or the model of the same group."""
    layouts = {}
    for rank, part in parts.items():
        with part.opened() as reader:
            layouts[rank] = reader.read("layout")
    if layout in layouts.values():
        return {rank: part for rank, part in parts.items() if layouts[rank] == layout}
    if len(kinds := sorted(set(layouts.values()))) == 1:
        return parts
    raise CheckpointError(
        f"the checkpoint has {kinds[0] or 'a whole model'} and {len(kinds) - 1} more, but this "
        f"rank has {layout or 'a whole model'}; only the number of replicas can change"
    )


def resized_state(everyone: Collective, training: Training, parts: dict[int, Part]) -> State:
    """Collective. The first part's state, with the mean of the models and new random seeds."""
    parts = everyone.each(lambda: _parts_like(parts, training.layout()))
    state = everyone.each(partial(_first_state, everyone, training, parts))
    if not any(everyone.gather(training.layout).values()):
        return _with_means(everyone, state, parts)

    def among_peers() -> State:
        peers = Collective(training.peers(), "load_checkpoint")
        peers.gather(list)
        return _with_means(peers, state, parts)

    return everyone.each(among_peers)


def _with_means(together: Collective, state: State, parts: dict[int, Part]) -> State:
    awaited = {
        address: value
        for address, value in addressed(state).items()
        if _is_combined(address, value) and address not in state["local"]
    }
    # If a rank dies, its tensors stay in `awaited`, and others average them in the next round.
    while awaited:
        share = partial(_means, list(parts.values()), _share(together, awaited), state["attackers"])
        for means in together.gather(share).values():
            for address, mean in means.items():
                value = awaited.pop(address)
                if mean is not None and value.numel():
                    value.copy_(mean.view(value.dtype).view(value.shape))
    return state
