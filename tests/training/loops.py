"""The register of training loops, and the parts that most of them share.

A loop takes a `Job` and returns the model that it has trained.
"""

from functools import partial

import torch
from torch import nn

LOOPS = {}
#: Enough to wrap around a schedule, and for exchanges to start at the forward pass.
STEPS = 6


def loop(function=None, **variants):
    """Register a loop; or, given `name=argument` pairs, one for each second argument."""
    if function is None:
        return partial(loop, **variants)
    for name, argument in variants.items():
        LOOPS[f"{function.__name__}-{name}"] = lambda job, given=argument: function(job, given)
    if not variants:
        LOOPS[function.__name__] = function
    return function


def network(job, dtype=torch.float64):
    return job.randomized(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), dtype)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def wrapped_sgd(job, model, every=1):
    return job.wrap(sgd(model.parameters()), model, every)


def loss_of(job, forward, shape=(5, 4), dtype=torch.float64):
    output = forward(job.random(*shape, dtype=dtype))
    return (output - job.random(*output.shape, dtype=dtype)).abs().square().mean()


def train(job, optimizer, forward, steps=STEPS, before_step=lambda: None, **batch):
    for _ in range(steps):
        optimizer.zero_grad()
        job.backward(loss_of(job, forward, **batch))
        before_step()
        job.step(optimizer)


def trained(job, model, forward=None, **batch):
    train(job, wrapped_sgd(job, model), forward or model, **batch)
    return model


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
