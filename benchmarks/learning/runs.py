"""One run of the benchmark: a simulated job that trains the example's GPT."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import bluefog.torch as bf
import texts
from bluefog.torch.algorithms import DiLoCo
from power_sgd import PowerSGD
from train_language_model import GPT, cut_up, held_out_loss, make_optimizer, train

STEPS, STEPS_PER_TEST = 500, 50
BASELINE, DEFAULT, ONE_BIT = "gradient_allreduce", "drift_corrected", "one_bit_gossip"
#: For each text, the model's width and depth.
MODELS = {"manuals": (48, 2), "other": (64, 3)}
#: The arguments of `GossipOptimizer`. An algorithm object serves once, so each call makes one.
SETTINGS: dict[str, Callable[[], dict[str, Any]]] = {
    BASELINE: lambda: {"algorithm": BASELINE},
    "PowerSGD": lambda: {"algorithm": PowerSGD(rank=4)},
    DEFAULT: dict,
    "drift_correction=False": lambda: {"drift_correction": False},
    ONE_BIT: lambda: {"algorithm": ONE_BIT},
    "diloco": lambda: {"algorithm": "diloco"},
    "diloco, momentum 0.5": lambda: {"algorithm": DiLoCo(outer_momentum=0.5)},
    "diloco, momentum 0.5, 10 steps": lambda: {"algorithm": DiLoCo(10, outer_momentum=0.5)},
    "noloco": lambda: {"algorithm": "noloco"},
}


class Run(NamedTuple):
    setting: str
    lr: float
    ranks: int = 8
    split: str = "by source"
    seed: int = 0
    inner: str = "AdamW"
    text: str = "manuals"


class Result(NamedTuple):
    #: The averaged model's, after every `STEPS_PER_TEST` steps.
    losses: list[float]
    #: By a rank in a step, in models.
    sent: float


@cache
def _passages(text: str) -> tuple[Tensor, Tensor]:
    return cut_up(texts.read(text))


def set_up(run: Run) -> tuple[GPT, list[Optimizer], Tensor]:
    """This rank's model, optimizers and passages."""
    torch.manual_seed(run.seed * run.ranks + bf.rank())
    training, model = _passages(run.text)[0], GPT(*MODELS[run.text])
    if run.split == "by source":
        own = training.tensor_split(run.ranks)[bf.rank()]
    else:
        own = training[bf.rank() :: run.ranks]
    hidden = [p for p in model.layers.parameters() if p.dim() == 2 and run.inner == "Muon"]
    inners = [make_optimizer([p for p in model.parameters() if p not in set(hidden)], run.lr)]
    if hidden:
        inners.append(torch.optim.Muon(hidden, run.lr, adjust_lr_fn="match_rms_adamw"))
    return model, [bf.GossipOptimizer(it, model, **SETTINGS[run.setting]()) for it in inners], own


def _program(run: Run) -> Result:
    (model, optimizers, own), test = set_up(run), _passages(run.text)[1]
    losses, sent = [], -bf.bytes_sent()
    for step, _ in enumerate(train(model, optimizers, own, STEPS), 1):
        if step % STEPS_PER_TEST == 0:
            sent += bf.bytes_sent()
            losses.append(held_out_loss(model, test))
            sent -= bf.bytes_sent()
    total = sum(bf.allgather_object(sent + bf.bytes_sent()))
    return Result(losses, total / run.ranks / STEPS / sum(p.nbytes for p in model.parameters()))


def perform(run: Run) -> Result:
    torch.set_num_threads(1)
    result = bf.simulate(run.ranks, _program, run)[0]
    assert result
    return result
