"""Trains one model under DDP, decent-dp or our optimizer, behind one interface with checks."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import bluefog.torch as bf
from timing import WORLD, Action

MakeOptimizer = Callable[[list[Tensor]], Optimizer]
#: Runs a model on a batch, and gives the loss.
Loss = Callable[[nn.Module], Tensor]


class Trainer(NamedTuple):
    model: nn.Module
    #: What to call instead of the model.
    wrapped: nn.Module
    #: None if the wrapper steps by itself.
    optimizer: Optimizer | None
    #: Whether it uses `backward_and_step`.
    is_fused: bool = False

    def step(self, loss: Loss) -> None:
        if self.optimizer:
            self.optimizer.zero_grad()
        if self.is_fused and isinstance(self.optimizer, bf.GossipOptimizer):
            return self.optimizer.backward_and_step(loss(self.wrapped))
        loss(self.wrapped).backward()
        if self.optimizer:
            self.optimizer.step()


Wrapper = Callable[[nn.Module, MakeOptimizer], Trainer]


def alone(model: nn.Module, make: MakeOptimizer) -> Trainer:
    return Trainer(model, model, make(list(model.parameters())))


def ours(model: nn.Module, make: MakeOptimizer, is_fused: bool = False, **settings: Any) -> Trainer:
    optimizer = bf.GossipOptimizer(make(list(model.parameters())), model, **settings)
    return Trainer(model, model, optimizer, is_fused)


def ddp(model: nn.Module, make: MakeOptimizer, megabytes: float = 25) -> Trainer:
    wrapped = DistributedDataParallel(model, bucket_cap_mb=megabytes, gradient_as_bucket_view=True)
    return Trainer(model, wrapped, make(list(model.parameters())))


def decent_dp(model: nn.Module, make: MakeOptimizer, megabytes: float = 25) -> Trainer:
    # Imported here, since the kit for GPUs has neither.
    from decent_dp.ddp import DecentralizedDataParallel
    from loguru import logger

    logger.disable("decent_dp")

    def make_named(named: list[tuple[str, Tensor]]) -> Optimizer:
        return make([parameter for _, parameter in named])

    wrapped = DecentralizedDataParallel(
        model, make_named, topology="one-peer-exp", bucket_size_in_mb=megabytes
    )
    return Trainer(model, wrapped, None)


def at_bucket_sizes(*sizes: float) -> dict[str, Wrapper]:
    """Both peers, with buckets of each size in MiB. `at_their_best` picks among them."""
    peers = {"DDP": ddp, "decent-dp": decent_dp}
    return {f"{name}@{mb}": partial(it, megabytes=mb) for name, it in peers.items() for mb in sizes}


def at_their_best(times: Mapping[str, float]) -> dict[str, float]:
    best: dict[str, float] = {}
    for setting, time in times.items():
        name = setting.partition("@")[0]
        best[name] = min(time, best.get(name, time))
    return best


def mlp(width: int, depth: int) -> nn.Module:
    """The same on every rank."""
    torch.manual_seed(0)
    return nn.Sequential(*(it for _ in range(depth) for it in (nn.Linear(width, width), nn.Tanh())))


def regression(*shape: int, scale: float = 0.5) -> Loss:
    """On a batch that differs from rank to rank. A small `scale` keeps the model moving slowly,
    as `checked_steps` needs."""
    inputs, targets = torch.randn(2, *shape, generator=torch.Generator().manual_seed(WORLD.rank))
    return lambda model: scale * nn.functional.mse_loss(model(inputs), targets)


def sgd(parameters: list[Tensor]) -> Optimizer:
    return torch.optim.SGD(parameters, lr=0.1)


def _samples(model: nn.Module) -> np.ndarray[Any, Any]:
    """By rank and parameter, numbers from all over that parameter."""
    flats = [parameter.detach().flatten() for parameter in model.parameters()]
    own = [flat[torch.linspace(0, len(flat) - 1, 256).long()] for flat in flats]
    return np.array(WORLD.allgather(torch.stack(own).numpy()))


def checked_steps(
    model: nn.Module,
    loss: Loss,
    wrappers: Mapping[str, Wrapper],
    steps: int = 6,
    paces: tuple[float, float] = (1, 1),
    tolerance: float = 0.1,
) -> dict[str, Action]:
    """A training step under each wrapper, and "alone". Every wrapper must move the mean model as
    training alone does, at a pace between `paces` times that, and keep each parameter closer
    together across the ranks. That holds only while the model has moved little."""
    start, actions, ends = _samples(model), {}, {}
    for name, wrap in {"alone": alone, **wrappers}.items():
        trainer = wrap(copy.deepcopy(model), sgd)
        actions[name] = partial(trainer.step, loss)
        for _ in range(steps):
            actions[name]()
        ends[name] = _samples(trainer.model) - start
    means = {name: end.mean(axis=0) for name, end in ends.items()}
    spreads = {name: end.std(axis=0).mean(axis=1) for name, end in ends.items()}
    for name in wrappers:
        pace = np.vdot(means[name], means["alone"]) / np.vdot(means["alone"], means["alone"])
        expected = np.clip(pace, *paces) * means["alone"]
        error = np.linalg.norm(means[name] - expected) / np.linalg.norm(expected)
        assert error < tolerance, f"{name} moves the mean model wrongly, by {error:.0%}"
        closeness = (spreads[name] / spreads["alone"]).max()
        assert closeness < 0.7, f"{name} leaves a parameter {closeness:.0%} as far apart"
    return dict(actions)
