"""Times gossip on a directed ring of GPUs, against torch.distributed's `batch_isend_irecv`."""

import argparse
import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

import bluefog.torch as bf
from peers import Method, all_libraries, checked, sample
from timing import SIZES, WORLD, medians, report, say, size_name

LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
#: How many tensors a model has, and the bytes of each.
MODELS = ((4, 16 << 20), (64, 1 << 20), (200, 16 << 10))


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def batched(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Averages the tensors in place, as one would by hand."""
    inboxes = list(map(torch.empty_like, tensors))
    transfers = [dist.P2POp(dist.irecv, inbox, LEFT) for inbox in inboxes]
    transfers += [dist.P2POp(dist.isend, tensor, RIGHT) for tensor in tensors]

    def average() -> None:
        for request in dist.batch_isend_irecv(transfers):
            request.wait()
        torch._foreach_lerp_(list(tensors), inboxes, 0.5)
        finish(tensors[0].device)

    return average


def through_host(x: Tensor) -> Tensor:
    """Calls that are counted per edge keep off NCCL."""
    return bf.neighbor_allreduce_(x, self_weight=0.5, src_weights={LEFT: 0.5}, dst_weights=[RIGHT])


def measure_tensor(size: int, device: torch.device) -> dict[str, float]:
    start, theirs = (sample(rank, size).to(device) for rank in (WORLD.rank, LEFT))
    own = start.clone()
    average = batched([own])

    def with_torch(_: Tensor) -> Tensor:
        average()
        return own

    methods: dict[str, Method] = {
        "ours": bf.neighbor_allreduce,
        "in place": bf.neighbor_allreduce_,
        "through the host": through_host,
        "torch": with_torch,
    }
    return medians(checked(methods, start, (start + theirs) / 2))


def measure_model(count: int, size: int, device: torch.device) -> dict[str, float]:
    """A step in which no parameter has a gradient, so that it only exchanges."""
    start, theirs = (sample(rank, size).to(device) for rank in (WORLD.rank, LEFT))
    model = nn.ParameterList(start.clone() for _ in range(count))
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = bf.GossipOptimizer(inner, model, algorithm="adapt_then_combine", broadcast=False)
    tensors = [start.clone() for _ in range(count)]

    def step() -> None:
        optimizer.step()
        optimizer.synchronize()

    contenders = {"ours": step, "torch": batched(tensors)}
    for action in contenders.values():
        action()
    for result in (*model, *tensors):
        torch.testing.assert_close(result.detach(), (start + theirs) / 2)
    return medians(contenders)


def choose_gpu() -> torch.device:
    device = torch.device("cuda", WORLD.rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    say(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    if torch.cuda.device_count() < WORLD.size:
        say("The ranks take turns on one GPU, with NCCL over loopback: this is no real exchange.")
        sockets = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ.update(sockets, NCCL_HOSTID=f"rank{WORLD.rank}")
    return device


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try this script on CPUs, with Gloo")
    on_cpu = parser.parse_args().cpu
    place = torch.device("cpu") if on_cpu else choose_gpu()
    with all_libraries("gloo" if on_cpu else "nccl"):
        # torch needs all ranks in its first NCCL call.
        dist.all_reduce(torch.zeros(1, device=place))
        finish(place)
        bf.set_topology(bf.RingGraph(WORLD.size, connect_style=2))
        bf.set_skip_negotiate_stage(True)
        rows = ((size_name(size), measure_tensor(size, place)) for size in SIZES)
        report(f"neighbor_allreduce at {WORLD.size} ranks", rows, [("in place", "torch")])
        rows = ((f"{n} of {size_name(size)}", measure_model(n, size, place)) for n, size in MODELS)
        report("An optimizer's exchange", rows, [("ours", "torch")])
