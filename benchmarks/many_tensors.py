"""Times gossip on each of ResNet-50's 161 tensors: all are started, and then all are awaited."""

import math
from collections.abc import Iterator

import torch
from mpi4py import MPI
from torch import Tensor

import bluefog.torch as bf
from exchange import LEFT, RIGHT
from peers import sample
from timing import WORLD, milliseconds, report


def resnet50_shapes() -> Iterator[tuple[int, ...]]:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            convolutions += [(4 * width, channels, 1, 1)] * (block == 0)
            channels = 4 * width
    for shape in convolutions:
        # With the weight and bias of its batch norm.
        yield from (shape, shape[:1], shape[:1])
    yield from ((1000, channels), (1000,))


def tensors_of(rank: int) -> list[Tensor]:
    return [sample(rank, 4 * math.prod(shape)).view(shape).clone() for shape in resnet50_shapes()]


def measure() -> dict[str, float]:
    xs, inboxes = tensors_of(WORLD.rank), tensors_of(LEFT)
    means = [(x + theirs) / 2 for x, theirs in zip(xs, inboxes, strict=True)]
    results, own = list(xs), [x.clone() for x in xs]
    assert (len(xs), sum(map(Tensor.numel, xs))) == (161, 25_557_032)
    parts = [(x, inbox, x.numpy(), inbox.numpy()) for x, inbox in zip(own, inboxes, strict=True)]

    def ours() -> list[Tensor]:
        results[:] = map(bf.wait, [bf.neighbor_allreduce_nonblocking(x) for x in results])
        return results

    def in_place() -> list[Tensor]:
        return list(map(bf.wait, [bf.neighbor_allreduce_nonblocking_(x) for x in xs]))

    def one_by_one() -> list[Tensor]:
        for x, inbox, x_array, inbox_array in parts:
            WORLD.Sendrecv(x_array, RIGHT, recvbuf=inbox_array, source=LEFT)
            x.lerp_(inbox, 0.5)
        return own

    def all_at_once() -> list[Tensor]:
        requests = [[WORLD.Irecv(part[3], LEFT), WORLD.Isend(part[2], RIGHT)] for part in parts]
        for pair, (x, inbox, *_) in zip(requests, parts, strict=True):
            MPI.Request.Waitall(pair)
            x.lerp_(inbox, 0.5)
        return own

    actions = {"ours": ours, "in place": in_place, "Sendrecv": one_by_one, "Isend": all_at_once}
    for name, action in actions.items():
        torch._foreach_copy_(own, tensors_of(WORLD.rank))
        torch.testing.assert_close(action(), means, msg=f"{name} is wrong")
    times = milliseconds(actions)
    return times | {"mpi4py": min(times["Sendrecv"], times["Isend"])}


if __name__ == "__main__":
    bf.init()
    bf.set_topology(bf.RingGraph(WORLD.size, connect_style=2))
    title = f"ResNet-50's tensors at {WORLD.size} ranks"
    report(title, [("161 tensors", measure())], [("ours", "mpi4py")], "milliseconds")
