"""What the tests of all trainers share. Only ranks import it, and the modules that train."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import networkx as nx
import numpy as np
import torch
import torch.distributed as dist

import bluefog.torch as bf

#: Two ranks would otherwise take their exact mean in every step, and never differ.
LAZY = nx.from_numpy_array(np.array([[0.9, 0.1], [0.1, 0.9]]), create_using=nx.DiGraph)


@contextmanager
def process_group(folder):
    """For one test of a job that stays up, and so must be left as it was."""
    store = (folder / "store").as_uri()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store, rank=bf.rank(), world_size=bf.size())
        try:
            yield
            bf.barrier()
        finally:
            forget_accelerate()
            dist.destroy_process_group()


def forget_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def flat(model):
    return torch.cat([it.detach().flatten().float() for it in model.parameters()])


def of_all(tensor):
    return bf.allgather(tensor[None])


def is_everywhere(tensor):
    return bool((of_all(tensor) == tensor).all())


def distance(one, other, name):
    """The largest difference. With FIGURES set, it is also added to that file."""
    found = float((one - other).abs().max())
    if (path := os.environ.get("FIGURES")) and bf.rank() == 0:
        with open(path, "a") as file:
            print(name, found, file=file)
    return found


def traffic():
    """torch's collectives so far, and our calls and bytes."""
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    return np.array([collectives, bf.stats()["calls"], bf.bytes_sent()])


def traffic_of_a_step(model, **options):
    """Of a plain loop on a copy of the model, after its first steps."""
    copies = torch.nn.ParameterList(
        it.detach().clone() for it in model.parameters() if it.requires_grad
    )
    optimizer = bf.GossipOptimizer(torch.optim.AdamW(copies.parameters()), copies, **options)
    for _ in range(3):
        before = traffic()
        sum(it.sum() for it in copies).backward()
        optimizer.step()
    return (traffic() - before).tolist()


class Samples(torch.utils.data.Dataset):
    """A regression. Each sample begins with its number."""

    def __init__(self, length=32):
        self.inputs = torch.randn(length, 4, generator=torch.Generator().manual_seed(length))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return index, self.inputs[index], self.inputs[index].sin().sum(0, keepdim=True)


def stream_of(items, has_length=False):
    methods = {"__iter__": lambda _: iter(items)}
    if has_length:
        methods["__len__"] = lambda _: len(items)
    return type("Stream", (torch.utils.data.IterableDataset,), methods)()


def net(dropout=0.0):
    """It starts differently on each rank."""
    torch.manual_seed(bf.rank())
    layers = torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Dropout(dropout)
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 1))


def loss_of(model, batch):
    return (model(batch[1]) - batch[2]).square().mean()


def is_sharded(seen, length=32):
    return sorted(index for part in bf.allgather_object(seen) for index in part) == [*range(length)]
