"""An asynchronous parameter server on a star of windows. Rank 0 serves; the others fit a model.

    bfrun -np 4 python examples/parameter_server.py

Workers fetch the weights and hand in gradients whenever they like. No rank waits for a round.
"""

import time

import torch

import bluefog.torch as bf

SERVER, FEATURES, STEPS, RATE = 0, 20, 300, 0.1

bf.init(bf.StarGraph)
if bf.size() < 2:
    raise SystemExit("a server needs workers: run this under bfrun -np 4")
torch.manual_seed(bf.rank())
truth = torch.linspace(-1, 1, FEATURES)
weights = torch.zeros(FEATURES)
bf.win_create(weights, "weights", zero_init=True)
bf.win_create(torch.zeros(FEATURES), "gradients", zero_init=True)


def serve() -> None:
    seen = dict.fromkeys(bf.in_neighbor_ranks(), 0)
    while min(seen.values()) < STEPS:
        for worker in seen:
            slot = bf.win_read("gradients", worker, reset=True)
            if arrived := slot.writes - seen[worker]:
                seen[worker] = slot.writes
                # The slot holds a sum of gradients, all taken at about the same weights.
                with bf.win_mutex("weights"):
                    weights.sub_(slot.tensor, alpha=RATE / arrived)
        time.sleep(0.0005)
    print(f"error {(weights - truth).norm():.1e} after {sum(seen.values())} gradients")


def work() -> None:
    for _ in range(STEPS):
        bf.win_get("weights", require_mutex=True)
        latest = bf.win_read("weights", SERVER).tensor
        batch = torch.randn(64, FEATURES)
        bf.win_accumulate(batch.T @ (batch @ (latest - truth)) / len(batch), "gradients")
        time.sleep(0.002)  # Stands for a larger model.


if bf.rank() == SERVER:
    serve()
else:
    work()
bf.win_free()
