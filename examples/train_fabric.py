"""A linear regression in a Fabric loop, with gossip in the place of DDP.

bfrun -np 4 python examples/train_fabric.py [FOLDER]
"""

import sys

import torch
from lightning.fabric import Fabric
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from bluefog.lightning import GossipStrategy

fabric = Fabric(strategy=GossipStrategy())  # type: ignore[arg-type]
fabric.launch()
torch.manual_seed(0)
inputs = torch.randn(1088, 10)
targets = inputs @ torch.randn(10, 1)
linear = torch.nn.Linear(10, 1)
model, optimizer = fabric.setup(linear, torch.optim.SGD(linear.parameters(), lr=0.1))
training, held_out = fabric.setup_dataloaders(
    DataLoader(TensorDataset(inputs[64:], targets[64:]), batch_size=8, shuffle=True),
    DataLoader(TensorDataset(inputs[:64], targets[:64]), batch_size=8),
)

for _ in range(2):
    for x, y in training:
        fabric.backward(mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()

model.eval()  # The next loader then runs on the mean of the ranks' models.
with torch.no_grad():
    loss = torch.stack([mse_loss(model(x), y) for x, y in held_out]).mean()
fabric.print(f"held-out loss {fabric.all_reduce(loss):.6f}")
folder = sys.argv[1] if sys.argv[1:] else "out/fabric"
fabric.save(f"{folder}/final.ckpt", {"model": model, "optimizer": optimizer})
