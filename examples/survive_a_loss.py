"""Trains as train_digits.py does, but rank 0 is killed midway and the others take over its digits.

bfrun -np 4 --min-np 3 python examples/survive_a_loss.py
"""

import argparse
import os
import signal

import torch

import bluefog.torch as bf
from train_digits import (
    BATCH_SIZE,
    accuracy,
    learn,
    load_data,
    make_model,
    make_optimizer,
    share_of,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="batches for each rank")
    parser.add_argument("--seed", type=int, default=0, help="for the split, model and batches")
    options = parser.parse_args()

    bf.init()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    training, test = load_data()
    own = share_of(training, bf.alive_ranks())

    @bf.on_rank_lost
    def share_out_again(alive: list[int]) -> None:
        nonlocal own
        own = share_of(training, alive)
        print(f"rank {bf.rank()} now has the digits {own.labels.unique().tolist()}")

    model = make_model()
    optimizer = bf.GossipOptimizer(make_optimizer(model), model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for step in range(options.steps):
        if bf.rank() == 0 and step == options.steps // 4:
            os.kill(os.getpid(), signal.SIGKILL)
        learn(model, optimizer, own.select(torch.randint(len(own.labels), (BATCH_SIZE,))))
        scheduler.step()

    with bf.averaged(model):
        if bf.rank() == bf.alive_ranks()[0]:
            print(f"{accuracy(model, test):.1%} on {len(test.labels)} held-out images")


if __name__ == "__main__":
    main()
