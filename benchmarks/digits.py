"""Trains a small Transformer on the digits, with each algorithm and compression.

    PYTHONPATH=examples bfrun -np 8 python benchmarks/digits.py out/digits.jsonl --all-settings

Each run adds a line to the file, and runs that the file already has are skipped.
"""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import bluefog.torch as bf
import train_digits
from bluefog.topology import base_k, complete, hierarchical, one_peer_exponential
from bluefog.torch.algorithms import ALGORITHMS, DiLoCo, Drift, NoLoCo
from bluefog.torch.compression import COMPRESSIONS, Sign
from digits_report import CORRECTED

STEPS = 600


class Transformer(nn.Module):
    """An image's eight rows are its tokens."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Linear(8, width)
        self.positions = nn.Parameter(torch.randn(8, width) / 2)
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Any:
        return self.head(self.layer(self.embedding(images[:, 0]) + self.positions).mean(dim=1))


def make_sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4)


OPTIMIZERS: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    "AdamW": train_digits.make_optimizer,
    "SGD": make_sgd,
    CORRECTED: make_sgd,
}
#: These run on shuffled data too, and at every number of ranks.
MAIN_SETTINGS = "gradient_allreduce", "drift_corrected"


def settings() -> dict[str, dict[str, Any]]:
    """The arguments of `GossipOptimizer`. An algorithm object serves once, so these are new."""
    directed = one_peer_exponential(bf.size())
    changed: dict[str, dict[str, Any]] = {
        "stochastic_gradient_push": {"topology": directed},
        "overlap_gradient_push": {"topology": directed},
        "diloco": {"algorithm": DiLoCo(inner_steps=5)},
        "noloco": {"algorithm": NoLoCo(inner_steps=5)},
    }
    return {
        **{name: {"algorithm": name, **changed.get(name, {})} for name in ALGORITHMS},
        "drift_correction=False": {"drift_correction": False},
        **{name: {"compression": name} for name in COMPRESSIONS if name != "float16"},
        "sign, complete graph": {"compression": Sign(1), "topology": complete(bf.size())},
        "hierarchical": {"topology": hierarchical(base_k(bf.machine_size()))},
    }


def may_correct(setting: str) -> bool:
    """Whether it corrects drift around SGD only on request, and is not the default then."""
    is_other = setting in ALGORITHMS and setting != "adapt_then_combine"
    return is_other and ALGORITHMS[setting]().drift is Drift.IF_ADAPTIVE


def run(inner: str, split: str, setting: str, seed: int) -> dict[str, float] | None:
    """The averaged model's test accuracy, and what a rank sends in a step, in models. None if the
    setting refuses the optimizer."""
    torch.manual_seed(seed)
    training, test = train_digits.load_data()
    if split == "by label":
        own = train_digits.share_of(training, bf.alive_ranks())
    else:
        own = training.select(torch.arange(bf.rank(), len(training.labels), bf.size()))
    model = Transformer()
    torch.manual_seed(seed * bf.size() + bf.rank())
    options = settings()[setting]
    if inner == CORRECTED:
        options["drift_correction"] = True
    try:
        optimizer = bf.GossipOptimizer(OPTIMIZERS[inner](model), model, **options)
    except ValueError:
        return None
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    before = bf.bytes_sent()
    for _ in range(STEPS):
        rows = torch.randint(len(own.labels), (train_digits.BATCH_SIZE,))
        train_digits.learn(model, optimizer, own.select(rows))
        scheduler.step()
    bf.barrier()
    sent = torch.tensor(bf.bytes_sent() - before, dtype=torch.float64)
    optimizer.unregister_window()
    with bf.averaged(model):
        accuracy = train_digits.accuracy(model, test)
    size = sum(parameter.nbytes for parameter in model.parameters())
    return {"accuracy": accuracy, "sent": float(bf.allreduce(sent)) / STEPS / size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--all-settings", action="store_true", help="on data split by label")
    parser.add_argument("--hierarchical", action="store_true", help="only that, on the same data")
    options = parser.parse_args()
    bf.init()
    torch.set_num_threads(1)
    lines = []
    if bf.rank() == 0:
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.touch()
        lines = options.results.read_text().splitlines()
    done = [json.loads(line)["run"] for line in bf.broadcast_object(lines)]
    cases = list(itertools.product(["by label", "shuffled"], MAIN_SETTINGS))
    if options.all_settings:
        others = settings().keys() - {*MAIN_SETTINGS, "hierarchical"}
        cases += [("by label", setting) for setting in settings() if setting in others]
    elif options.hierarchical:
        cases = [("by label", "hierarchical")]
    for (split, setting), inner, seed in itertools.product(cases, OPTIMIZERS, range(options.seeds)):
        key = [inner, split, bf.size(), setting, seed]
        if key in done or (inner == CORRECTED and not may_correct(setting)):
            continue
        if (result := run(inner, split, setting, seed)) and bf.rank() == 0:
            with options.results.open("a") as file:
                print(json.dumps({"run": key, **result}), file=file)
            print(*key, f"{result['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    main()
