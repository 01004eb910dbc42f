"""Learns the digits while ranks come and go. docs/spot-machines.md goes through it.

export BLUEFOG_SECRET=a-long-random-text
bfrun -np 2 --min-np 1 --max-np 8 --port 7000 python examples/spot_digits.py
bfrun --join localhost:7000 -np 2 python examples/spot_digits.py
"""

import argparse
import time
from itertools import chain

import torch
from torch.utils.data import DataLoader, TensorDataset

import bluefog.torch as bf
from train_digits import BATCH_SIZE, Digits, accuracy, learn, load_data, make_model, make_optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200, help="batches for each rank")
    parser.add_argument("--pause", type=float, default=0.1, help="seconds, to give you time")
    parser.add_argument("--checkpoint", help="a folder to save in, and to resume from")
    options = parser.parse_args()

    bf.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)  # All ranks must split the data alike.
    training, test = load_data()
    dataset = TensorDataset(*training)
    sampler = bf.ElasticSampler(dataset)
    batches = chain(
        DataLoader(dataset, BATCH_SIZE, sampler=sampler)
    )  # It starts at the first next().
    model = make_model()
    optimizer = bf.GossipOptimizer(make_optimizer(model), model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    for step in bf.steps(
        options.steps,
        model,
        optimizer,
        scheduler=scheduler,
        sampler=sampler,
        checkpoint=options.checkpoint,
        every=100 if options.checkpoint else None,
    ):
        learn(model, optimizer, Digits(*next(batches)))
        scheduler.step()
        if step % 50 == 0:
            score, ranks = accuracy(model, test), bf.alive_ranks()
            print(f"step {step}: rank {bf.rank()} of {ranks} has {score:.1%}")
        time.sleep(options.pause)

    if bf.rank() == bf.alive_ranks()[0]:
        print(f"{accuracy(model, test):.1%} on {len(test.labels)} held-out images")


if __name__ == "__main__":
    main()
