"""A linear regression under Lightning's Trainer, with gossip in the place of DDP.

bfrun -np 4 python examples/train_lightning.py [FOLDER]
"""

import sys

import lightning
import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from bluefog.lightning import GossipStrategy


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(10, 1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return mse_loss(self.linear(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


folder = sys.argv[1] if sys.argv[1:] else "out/lightning"
torch.manual_seed(0)
inputs = torch.randn(1088, 10)
targets = inputs @ torch.randn(10, 1)
training = DataLoader(TensorDataset(inputs[64:], targets[64:]), batch_size=8, shuffle=True)
held_out = DataLoader(TensorDataset(inputs[:64], targets[:64]), batch_size=8)

trainer = lightning.Trainer(
    strategy=GossipStrategy(),
    max_epochs=2,
    default_root_dir=folder,
    enable_progress_bar=False,
)
trainer.fit(Regression(), training, held_out)
trainer.save_checkpoint(f"{folder}/final.ckpt")

if trainer.is_global_zero:
    saved = Regression.load_from_checkpoint(f"{folder}/final.ckpt", map_location="cpu")
    print(f"held-out loss {trainer.callback_metrics['loss']:.6f}")
    print(f"the saved model's is {mse_loss(saved.linear(inputs[:64]), targets[:64]):.6f}")
