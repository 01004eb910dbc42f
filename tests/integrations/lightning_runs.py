"""A small model under Lightning's Trainer, with our strategy or with DDP."""

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import bluefog.torch as bf
from bluefog.lightning import GossipStrategy
from integrations.common import Samples, flat, loss_of, net, traffic


class Model(lightning.LightningModule):
    """The dicts have an entry for each step after which they were looked at."""

    def __init__(self, dropout=0.0, overflows_at=None):
        super().__init__()
        self.net, self.overflows_at = net(dropout), overflows_at
        self.seen, self.own, self.traffic, self.evaluated = [], {}, {}, {}

    def forward(self, inputs):
        return checkpoint(self.net, inputs, use_reentrant=False)

    def training_step(self, batch, _):
        self.seen += batch[0].tolist()
        overflows = self.global_step == self.overflows_at and bf.rank() == 1
        self.log("training", loss := loss_of(self, batch), False, None, False, True, sync_dist=True)
        return loss * (1e38 if overflows else 1)

    def on_train_batch_end(self, *_):
        self.own[self.global_step] = flat(self)
        self.traffic.setdefault(self.global_step, traffic())

    def validation_step(self, batch, _):
        self.evaluated[self.global_step] = flat(self)
        self.log("loss", loss_of(self, batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def cost_of(self, step):
        return (self.traffic[step] - self.traffic[step - 1]).tolist()


class Manual(Model):
    """It has an optimizer for each layer, and accumulates two batches by itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, number):
        steps = number % 2 == 1
        for optimizer in self.optimizers():
            with optimizer.toggle_model(sync_grad=steps):
                self.manual_backward(loss_of(self, batch))
                if steps:
                    self.clip_gradients(optimizer, 0.5, "norm")
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 3)]


def with_scaler():
    """Lightning makes one only on a GPU."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))


def trainer(folder, gossip=None, **changes):
    settings = {
        "default_root_dir": folder,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if gossip is None:
        settings |= {"strategy": "ddp_find_unused_parameters_true", "devices": bf.size()}
    else:
        settings["strategy"] = GossipStrategy(**gossip)
    return lightning.Trainer(**settings | changes)


def loaders():
    """On two ranks an epoch has 4 batches."""
    return DataLoader(Samples(), 4, shuffle=True), DataLoader(Samples(12), 2)


def fitted(folder, gossip=None, model=None, resume=None, **changes):
    model = Model() if model is None else model
    trainer(folder, gossip, **changes).fit(model, *loaders(), ckpt_path=resume)
    return model
