"""The mean of the ranks' models, of the kind that the algorithms which train them call for."""

from torch import Tensor
from torch.nn.parameter import is_lazy

from bluefog._gossip.gossip import Gossip
from bluefog._gossip.models import named_tensors
from bluefog._group import Group
from bluefog.torch._optimizer.registry import attackers, steppers
from bluefog.torch._step.parameter_set import Models, as_models, local_tensors
from bluefog.torch._tensors.mean import trimmed_average_
from bluefog.torch._tensors.shards import shard_of


def shared_tensors(model: Models, with_buffers: bool) -> dict[str, Tensor]:
    """Each once, by name, without those that are each rank's own or have no values yet."""
    models = as_models(model)
    names: dict[Tensor, str] = {}
    for index, module in enumerate(models):
        prefix = f"model[{index}]" if models[1:] else ""
        names |= {shard_of(it): name for name, it in module.named_parameters(prefix)}
        if with_buffers:
            names |= {shard_of(it): name for name, it in module.named_buffers(prefix)}
    local = local_tensors(models)
    return dict(named_tensors((n, t) for t, n in names.items() if not (t in local or is_lazy(t))))


def average_as_trained(group: Group, parts: dict[Tensor, list[Tensor]], names: list[str]) -> None:
    """Overwrite the parts with the kind of mean that the algorithms of their tensors call for."""
    weights: dict[Tensor, float] = {}
    for stepper in steppers:
        is_holder = not parts.keys().isdisjoint(stepper.inner.parameters.everything())
        if not (is_holder and stepper.hooks.are_attached):
            continue
        weights.update(stepper.algorithm.weights(stepper.current))
        for parameter, values, weight in stepper.algorithm.shares(stepper.current):
            weights[parameter] += weight
            for part in parts.get(parameter, ()):
                part.lerp_(values, weight / weights[parameter])
    tensors = dict(zip(names, parts, strict=True))
    uneven = [name for name, tensor in tensors.items() if weights.get(tensor, 1) != 1]
    reports = group.allgather_object((max([0, *(attackers.get(it, 0) for it in parts)]), uneven))
    if most := max(count for count, _ in reports):
        return trimmed_average_(group, [part for own in parts.values() for part in own], most)
    weighted = {name for _, uneven in reports for name in uneven}
    for name in sorted(weighted):
        Gossip(group, parts[tensors[name]].copy).average_exactly(weights.get(tensors[name], 1))
    even = [part for name, it in tensors.items() if name not in weighted for part in parts[it]]
    Gossip(group, even.copy).average_exactly()
