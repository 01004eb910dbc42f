"""Trains a small GPT from scratch on the bytes of some text files, over a slow link.

    bfrun -np 2 -H host1:1,host2:1 python examples/train_language_model.py book.txt more.txt

Each rank reads its own stretch of the text. `--algorithm gradient_allreduce` trains as DDP does.
"""

import argparse
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

import bluefog.torch as bf

#: The bytes of context, and the passages in a rank's batch.
LENGTH, BATCH_SIZE = 32, 8
HEAD_WIDTH = 16
WARM_UP = 25


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.ReLU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.attend(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        x = x + self.merge(seen.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


class GPT(nn.Module):
    """Knows positions only by attending less to what is far away (ALiBi, arXiv 2108.12409)."""

    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))
        distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        slopes = torch.logspace(0, -1, width // HEAD_WIDTH).view(1, -1, 1, 1)
        self.mask = nn.Buffer(
            (-slopes * distance).masked_fill(distance < 0, -math.inf), persistent=False
        )

    def forward(self, passages: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it, in nats."""
        tokens = passages.long()
        x = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x, self.mask)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def cut_up(text: bytes, held_out: int = 2048) -> tuple[Tensor, Tensor]:
    """The passages to train on, and at most so many others, from all over the text."""
    count = len(text) // (LENGTH + 1)
    passages = torch.frombuffer(bytearray(text), dtype=torch.uint8, count=count * (LENGTH + 1))
    passages = passages.view(count, -1)
    is_held_out = torch.arange(count) % max(-(-count // held_out), 10) == 0
    return passages[~is_held_out], passages[is_held_out]


def make_optimizer(parameters: Sequence[Tensor], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def train(
    model: GPT, optimizers: Sequence[torch.optim.Optimizer], passages: Tensor, steps: int
) -> Iterator[float]:
    """The loop that DDP would have. Yields this rank's loss after each step."""

    def rate(step: int) -> float:
        return min((step + 1) / WARM_UP, 1) * (1 + math.cos(math.pi * step / steps)) / 2

    schedulers = [torch.optim.lr_scheduler.LambdaLR(it, rate) for it in optimizers]
    for _ in range(steps):
        model.zero_grad()
        loss = model(passages[torch.randint(len(passages), (BATCH_SIZE,))])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        yield loss.item()


@torch.no_grad()
def held_out_loss(model: GPT, passages: Tensor) -> float:
    """That of the averaged model. The ranks share the work."""
    own = passages.tensor_split(bf.size())[bf.rank()]
    with bf.averaged(model):
        total = sum(float(model(batch)) * len(batch) for batch in own.split(64) if len(batch))
    return sum(bf.allgather_object(total)) / len(passages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+", help="the same on every host")
    parser.add_argument("--algorithm", default="one_bit_gossip", choices=bf.algorithms.ALGORITHMS)
    parser.add_argument("--steps", type=int, default=500, help="batches for each rank")
    parser.add_argument("--lr", type=float, default=0.02)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not 0 < options.lr < math.inf:
        parser.error("--lr must be above 0")
    try:
        text = b"".join(file.read_bytes() for file in options.files)
    except OSError as error:
        parser.error(str(error))

    bf.init()
    if len(text) < (least := 2 * bf.size() * (LENGTH + 1)):
        raise SystemExit(f"the text has {len(text)} bytes, but {bf.size()} ranks need {least}")
    torch.set_num_threads(1)  # More would only wait for each other, on so small a model.
    torch.manual_seed(bf.rank())
    training, test = cut_up(text)
    own, model = training.tensor_split(bf.size())[bf.rank()], GPT()
    inner = make_optimizer(list(model.parameters()), options.lr)
    optimizer = bf.GossipOptimizer(inner, model, algorithm=options.algorithm)

    before, sent, start = held_out_loss(model, test), bf.bytes_sent(), time.perf_counter()
    losses = train(model, [optimizer], own, options.steps)
    with tqdm(losses, "training", options.steps, unit="step", disable=bf.rank() != 0) as progress:
        for loss in progress:
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
    sent, seconds = bf.bytes_sent() - sent, time.perf_counter() - start
    after = held_out_loss(model, test)
    if bf.rank() == 0:
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
        print(f"Rank 0 sent {sent / 1e6:,.1f} MB in {options.steps} steps and {seconds:.1f} s")


if __name__ == "__main__":
    main()
