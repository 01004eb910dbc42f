"""A training loop on CUDA tensors, for whole jobs and notebooks to import."""

import gpus
import torch

import bluefog.torch as bf

bf.init()
_gpu = gpus.in_use(seed=bf.rank())
_gpu.__enter__()
model = torch.nn.Linear(2, 1).to(gpus.device())
optimizer = bf.GossipOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)


def train(steps):
    """Returns the last loss."""
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.ones(2, device=gpus.device())).square().sum()
        loss.backward()
        optimizer.step()
    return loss
