"""A model whose one parameter shows the weights with which it was mixed."""

import torch
from torch import nn

import bluefog.torch as bf


class Probe(nn.Module):
    """Starts as this rank's row of the identity, so that one exchange makes it a row of W."""

    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(own_row())

    def forward(self):
        return self.x.sum()

    def reset(self):
        self.x.detach().copy_(own_row())
        self.zero_grad()

    def is_unmixed(self):
        return torch.equal(self.x, own_row())

    def wrapped(self, wrapper=bf.GossipOptimizer, lr=0, **options):
        if wrapper is bf.GossipOptimizer:
            options.setdefault("broadcast", False)
        return wrapper(torch.optim.SGD(self.parameters(), lr=lr), self, **options)


def own_row():
    return torch.eye(bf.size(), dtype=torch.float64)[bf.rank()].clone()


def mixed_once(model, optimizer):
    """This rank's row of the W of one step."""
    model.reset()
    model().backward()
    optimizer.step()
    return model.x.tolist()


def warmed_up(model, optimizer):
    """Step until exchanges start at the forward pass, under the algorithms that do so."""
    for _ in range(2):
        mixed_once(model, optimizer)
    model.reset()
    return optimizer
