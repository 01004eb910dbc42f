"""A training run with every kind of state, and ways to compare states."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import bluefog.torch as bf
from bluefog.torch._checkpoint._random import random_state

INNER = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.05),
}


def refused(pattern):
    return pytest.raises(bf.CheckpointError, match=pattern)


def assert_same(found, expected, path="value"):
    """Equal in type, order and bits, at every level."""
    assert type(found) is type(expected), (path, found, expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()), path)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), (path, found, expected)
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor):
        facts = [(t.dtype, t.layout, t.device, t.shape, _bits(t)) for t in (found, expected)]
        assert facts[0] == facts[1], (path, found, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        facts = [(array.dtype, array.shape, array.tobytes()) for array in (found, expected)]
        assert facts[0] == facts[1], (path, found, expected)
    elif isinstance(expected, float | complex):
        assert repr(found) == repr(expected), (path, found, expected)
    else:
        assert found == expected, (path, found, expected)


def _bits(tensor):
    if tensor.is_meta:
        return None
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    return flat.view(torch.uint8).tolist()


def filled(value, inputs=2):
    """A model whose parameters all have one value."""
    model = nn.Linear(inputs, 1).double()
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


class Run:
    """Makes `every` passes between exchanges, and `passes_per_step` between steps."""

    def __init__(self, seed, wrap=bf.GossipOptimizer, inner="adam", every=1, passes_per_step=1):
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(100 * seed + bf.rank())
        layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)
        self.model = nn.Sequential(*layers)
        #: It is trained, but belongs to no module.
        self.gain = torch.rand(1, requires_grad=True)
        optimizer = INNER[inner]([*self.model.parameters(), self.gain])
        self.optimizer = wrap(optimizer, self.model, num_steps_per_communication=every)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3, 8], 0.7)
        self.passes, self.passes_per_step = 0, passes_per_step

    def train(self, until):
        while self.passes < until:
            inputs = torch.randn(4, 3) + random.gauss(0, 1) + np.random.randn()
            (self.gain * self.model(inputs) - 1).square().mean().backward()
            self.passes += 1
            if self.passes % self.passes_per_step == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
        return self

    def save(self, folder):
        extra = {"passes": self.passes, "scheduler": self.scheduler.state_dict()}
        bf.save_checkpoint(folder, self.model, self.optimizer, **extra)

    def load(self, folder):
        if (extra := bf.load_checkpoint(folder, self.model, self.optimizer)) is not None:
            self.passes = extra["passes"]
            self.scheduler.load_state_dict(extra["scheduler"])
        return self

    def state(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        parts = [part.state_dict() for part in (self.model, self.optimizer, self.scheduler)]
        return copy.deepcopy([*parts, self.gain.detach(), gradients, random_state(None)])
