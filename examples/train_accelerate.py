"""A linear regression in an Accelerate loop, with gossip in the place of DDP.

bfrun -np 4 python examples/train_accelerate.py [FOLDER]
"""

import sys

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from bluefog.accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
inputs = torch.randn(1124, 10)
targets = inputs @ torch.randn(10, 1)
model = torch.nn.Linear(10, 1)
model, optimizer, training, held_out = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    DataLoader(TensorDataset(inputs[100:], targets[100:]), batch_size=8, shuffle=True),
    DataLoader(TensorDataset(inputs[:100], targets[:100]), batch_size=8),
)

for _ in range(3):
    model.train()
    for x, y in training:
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()

    model.eval()  # The next loader then runs on the mean of the ranks' models.
    with torch.no_grad():
        errors = torch.cat([accelerator.gather_for_metrics(model(x) - y) for x, y in held_out])

accelerator.print(f"held-out loss {errors.square().mean():.6f} on {len(errors)} samples")
accelerator.save_model(model, sys.argv[1] if sys.argv[1:] else "out/accelerate")
accelerator.end_training()
