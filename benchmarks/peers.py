"""Shared by the benchmarks: set-up of the libraries to compare with, inputs, and result checks."""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import bluefog.torch as bf
from timing import SIZES, WORLD, Action

#: Takes a rank's tensor, which it may overwrite, and gives the next.
Method = Callable[[Tensor], Tensor]


def chosen_sizes(description: str | None) -> list[int]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, help="in bytes")
    return list(parser.parse_args().sizes)


@contextmanager
def all_libraries(backend: str = "gloo") -> Iterator[None]:
    """Start bluefog and torch.distributed beside mpi4py."""
    bf.init()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend)
    yield
    dist.destroy_process_group()
    WORLD.Barrier()


def sample(rank: int, size: int) -> Tensor:
    """`size` bytes of float32 that differ from rank to rank."""
    return torch.rand(size // 4, generator=torch.Generator().manual_seed(rank % WORLD.size))


def checked(methods: Mapping[str, Method], start: Tensor, expected: Tensor) -> dict[str, Action]:
    """`x = method(x)` for each method, which must turn `start` into `expected`."""
    for name, method in methods.items():
        torch.testing.assert_close(method(start.clone()), expected, msg=f"{name} is wrong")
    states = {name: start.clone() for name in methods}

    def advance(name: str) -> None:
        states[name] = methods[name](states[name])

    return {name: partial(advance, name) for name in methods}
