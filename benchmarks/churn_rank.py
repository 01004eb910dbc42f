"""One rank of churn.py, under the system that its argument names. It notes each step in a file."""

import json
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

#: Seconds in which a step sleeps, as it would wait for a GPU.
COMPUTATION = 0.2
BATCH_SIZE = 16
#: For each step: its number, the loss, and how many ranks took part.
Steps = Iterator[tuple[int, Tensor, int]]


def backward(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    loss = nn.functional.cross_entropy(model(images), labels)
    time.sleep(COMPUTATION)
    loss.backward()
    return loss.detach()


def random_batch(data: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    rows = torch.randint(len(data[1]), (BATCH_SIZE,))
    return data[0][rows], data[1][rows]


def by_gossip(model: nn.Module, inner: torch.optim.Optimizer, data: Any) -> Steps:
    import bluefog.torch as bf

    bf.init()
    optimizer, dataset = bf.GossipOptimizer(inner, model), torch.utils.data.TensorDataset(*data)
    sampler = bf.ElasticSampler(dataset)
    batches = iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=sampler))
    for step in bf.steps(10**6, model, optimizer, sampler=sampler):
        optimizer.zero_grad()
        loss = backward(model, *next(batches))
        optimizer.step()
        yield step, loss, len(bf.alive_ranks())


def by_ddp(model: nn.Module, optimizer: torch.optim.Optimizer, data: Any) -> Steps:
    """It saves after every step, so that a restart loses no work."""
    # torchrun keeps its store across restarts, where Gloo would find the last attempt's addresses.
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    attempt = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    first, saved = 0, Path("saved.pt")
    if saved.exists():
        first, weights, state = torch.load(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for step in range(first, 10**6):
        optimizer.zero_grad()
        loss = backward(wrapped, *random_batch(data))
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "draft.pt")
            Path("draft.pt").replace(saved)
        yield step, loss, size


def by_torchft(model: nn.Module, inner: torch.optim.Optimizer, data: Any) -> Steps:
    """Each process is a replica group, with a store of its own."""
    import torchft

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load,
        lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        replica_id=f"{os.getpid()}",
        hostname="localhost",
    )
    optimizer = torchft.Optimizer(manager, inner)
    while True:
        step = manager.current_step()
        optimizer.zero_grad()
        loss = backward(model, *random_batch(data))
        # The hook of torchft 0.2.0's DistributedDataParallel fails an assertion when a peer dies.
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        flat = nn.utils.parameters_to_vector(gradients)
        manager.allreduce(flat).wait()
        nn.utils.vector_to_parameters(flat, gradients)
        optimizer.step()
        if manager.current_step() > step:
            yield manager.current_step() - 1, loss, manager.num_participants()


def main() -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
    train = {"bluefog-rs": by_gossip, "torchrun with DDP": by_ddp, "torchft": by_torchft}
    steps = train[sys.argv[1]](model, torch.optim.AdamW(model.parameters()), torch.load("data.pt"))
    with open(f"steps-{os.getpid()}", "w", buffering=1) as file:
        for step, loss, ranks in steps:
            print(json.dumps([time.monotonic(), os.getpid(), step, float(loss), ranks]), file=file)


if __name__ == "__main__":
    main()
