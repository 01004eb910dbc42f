"""An Accelerate loop that outlives a lost rank. Rank 0 kills itself half way.

bfrun -np 3 --min-np 2 python examples/spot_accelerate.py
"""

import os
import signal
from itertools import chain

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import bluefog.torch as bf
from bluefog.accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
inputs = torch.randn(1124, 10)
targets = inputs @ torch.randn(10, 1)
dataset = TensorDataset(inputs[100:], targets[100:])
sampler = bf.ElasticSampler(dataset)
model = torch.nn.Linear(10, 1)
model, optimizer, training, held_out = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    DataLoader(dataset, batch_size=8, sampler=sampler),
    DataLoader(TensorDataset(inputs[:100], targets[:100]), batch_size=8),
)

batches = chain(training)
for step in bf.steps(100, model, optimizer, sampler=sampler):
    if step == 50 and bf.rank() == 0 and bf.is_elastic():
        os.kill(os.getpid(), signal.SIGKILL)
    x, y = next(batches)
    accelerator.backward(mse_loss(model(x), y))
    optimizer.step()
    optimizer.zero_grad()

model.eval()
with torch.no_grad():
    errors = torch.cat([accelerator.gather_for_metrics(model(x) - y) for x, y in held_out])
if accelerator.is_main_process:
    print(f"held-out loss {errors.square().mean():.6f} on {len(errors)} samples")
    print(f"rank {bf.rank()} is the main one of {accelerator.num_processes}")
