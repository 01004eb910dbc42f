"""One training loop, under Accelerate or Fabric, ours or the stock one."""

from contextlib import nullcontext

import torch
from torch.utils.data import DataLoader

import bluefog.torch as bf
from integrations.common import Samples, flat, forget_accelerate, loss_of, net, traffic


class Loop:
    """32 samples on two ranks make 4 batches an epoch. The lists have an entry for each step."""

    def __init__(
        self,
        gossip=None,
        accumulation=1,
        dropout=0.0,
        precision=None,
        shuffle=True,
        optimizer=torch.optim.AdamW,
        **arguments,
    ):
        self.accumulation, self.arguments = accumulation, arguments
        self.seen, self.own, self.traffic, self.evaluated = [], [], [], []
        model = net(dropout)
        optimizer = optimizer(model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        loaders = DataLoader(Samples(), 4, shuffle=shuffle), DataLoader(Samples(10), 2)
        self.set_up(gossip, precision, model, optimizer, *loaders)

    def train(self, epochs=1, overflows_at=None):
        for _ in range(epochs):
            self.model.train()
            for number, batch in enumerate(self.training, 1):
                self.seen += batch[0].tolist()
                steps = number % self.accumulation == 0 or number == len(self.training)
                overflows = len(self.own) == overflows_at and bf.rank() == 1
                self.take(batch, steps, 1e38 if overflows else 1)
                if steps:
                    self.own.append(flat(self.model))
                    self.traffic.append(traffic())
        return self

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for batch in self.held_out:
                loss_of(self.model, batch)
        self.evaluated.append(flat(self.model))
        return self

    def cost_of_last_step(self):
        return (self.traffic[-1] - self.traffic[-2]).tolist()

    @property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]


def accelerator(gossip=None, **arguments):
    import accelerate

    import bluefog.accelerate

    forget_accelerate()
    if gossip is None:
        return accelerate.Accelerator(cpu=True, **arguments)
    return bluefog.accelerate.Accelerator(**arguments, **gossip)


class AccelerateLoop(Loop):
    def set_up(self, gossip, precision, *objects):
        mixed = "bf16" if precision == "bf16" else None
        self.accelerator = it = accelerator(
            gossip,
            gradient_accumulation_steps=self.accumulation,
            mixed_precision=mixed,
            **self.arguments,
        )
        if precision == "scaler":
            # Accelerate makes one only on a GPU.
            it.scaler = self.scaler = torch.amp.GradScaler("cpu")
        prepared = it.prepare(*objects, self.scheduler)
        self.model, self.optimizer, self.training, self.held_out, self.scheduler = prepared

    def take(self, batch, steps, factor):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(loss_of(self.model, batch) * factor)
            assert self.accelerator.sync_gradients == steps
            if steps and self.accelerator.scaler:
                self.scaler.unscale_(self.optimizer.optimizer)
            if steps:
                self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def save(self, path):
        self.accelerator.save_state(path)

    def load(self, path):
        self.accelerator.load_state(path)

    def saved_weights(self, path):
        from safetensors.torch import load_file

        return load_file(path / "model.safetensors")


def fabric(gossip=None, **arguments):
    from lightning import Fabric

    from bluefog.lightning import GossipStrategy

    if gossip is None:
        made = Fabric(strategy="ddp", devices=bf.size(), **arguments)
    else:
        made = Fabric(strategy=GossipStrategy(**gossip), **arguments)
    made.launch()
    return made


class FabricLoop(Loop):
    def set_up(self, gossip, precision, model, optimizer, *loaders):
        from lightning.fabric.plugins import MixedPrecision

        arguments = {"precision": "bf16-mixed"} if precision == "bf16" else {}
        if precision == "scaler":
            self.scaler = torch.amp.GradScaler("cpu", init_scale=256)
            arguments["plugins"] = MixedPrecision("16-mixed", "cpu", self.scaler)
        self.fabric = fabric(gossip, **arguments)
        self.model, self.optimizer = self.fabric.setup(model, optimizer)
        self.training, self.held_out = self.fabric.setup_dataloaders(*loaders)

    def take(self, batch, steps, factor):
        with nullcontext() if steps else self.fabric.no_backward_sync(self.model):
            self.fabric.backward(loss_of(self.model, batch) * factor)
        if steps:
            clipping = {"max_norm": 0.5, "error_if_nonfinite": False}
            self.fabric.clip_gradients(self.model, self.optimizer, **clipping)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def _state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def save(self, path):
        self.fabric.save(path, self._state())

    def load(self, path):
        self.fabric.load(path, self._state())

    def saved_weights(self, path):
        return torch.load(path, weights_only=True)["model"]


LOOPS = AccelerateLoop, FabricLoop
