"""Times blocking calls on a directed ring of GPUs against torch.distributed's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import bluefog.torch as bf
from gpu_rank import Bench, Row, Target, started
from peers import Method, checked, sample
from timing import SIZES, WORLD, Action, size_name

LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
#: How many tensors a model has, and the bytes of each.
MODELS = ((4, 16 << 20), (64, 1 << 20), (200, 16 << 10))
#: By row, the most that a call may take of torch's time. Within 5% counts as level.
BOUNDS = {size_name(size): 1.5 if size < 16 << 20 else 1.05 for size in SIZES}
TARGET = Target(
    "within 1.5 times batch_isend_irecv, and 1.05 from 16 MiB",
    lambda label, row: row["in place"] <= BOUNDS[label] * row["torch"],
)


def microseconds(bench: Bench, contenders: Mapping[str, Action]) -> Row:
    times = bench.seconds({name: bench.blocking(action) for name, action in contenders.items()})
    return {name: 1e6 * time for name, time in times.items()}


def batched(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Averages the tensors in place, as one would by hand."""
    inboxes = list(map(torch.empty_like, tensors))
    transfers = [dist.P2POp(dist.irecv, inbox, LEFT) for inbox in inboxes]
    transfers += [dist.P2POp(dist.isend, tensor, RIGHT) for tensor in tensors]

    def average() -> None:
        for request in dist.batch_isend_irecv(transfers):
            request.wait()
        torch._foreach_lerp_(list(tensors), inboxes, 0.5)

    return average


def through_host(x: Tensor) -> Tensor:
    """Calls that are counted per edge keep off NCCL."""
    return bf.neighbor_allreduce_(x, self_weight=0.5, src_weights={LEFT: 0.5}, dst_weights=[RIGHT])


def measure_gossip(bench: Bench, size: int) -> Row:
    start, theirs = (sample(rank, size).to(bench.device) for rank in (WORLD.rank, LEFT))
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
    return microseconds(bench, checked(methods, start, (start + theirs) / 2))


def measure_allreduce(bench: Bench, size: int) -> Row:
    def with_torch(x: Tensor) -> Tensor:
        # Gloo cannot take the mean by itself.
        dist.all_reduce(x, dist.ReduceOp.SUM if bench.on_cpu else dist.ReduceOp.AVG)
        return x.div_(WORLD.size) if bench.on_cpu else x

    starts = torch.stack([sample(rank, size) for rank in range(WORLD.size)]).to(bench.device)
    methods: dict[str, Method] = {"ours": bf.allreduce_, "torch": with_torch}
    return microseconds(bench, checked(methods, starts[WORLD.rank], starts.mean(0)))


def measure_model(bench: Bench, count: int, size: int) -> Row:
    """A step in which no parameter has a gradient, so that it only exchanges."""
    start, theirs = (sample(rank, size).to(bench.device) for rank in (WORLD.rank, LEFT))
    model = nn.ParameterList(start.clone() for _ in range(count))
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = bf.GossipOptimizer(inner, model, algorithm="adapt_then_combine", broadcast=False)
    tensors = [start.clone() for _ in range(count)]

    def step() -> None:
        optimizer.step()
        optimizer.synchronize()

    contenders = {"ours": step, "torch": batched(tensors)}
    for action in contenders.values():
        bench.blocking(action)()
    for result in (*model, *tensors):
        torch.testing.assert_close(result.detach(), (start + theirs) / 2)
    return microseconds(bench, contenders)


if __name__ == "__main__":
    with started(__doc__, ("neighbor_allreduce", "allreduce", "optimizer")) as (bench, table):
        bf.set_topology(bf.RingGraph(WORLD.size, connect_style=2))
        bf.set_skip_negotiate_stage(True)
        where = f"at {WORLD.size} ranks against torch.distributed"
        if table == "neighbor_allreduce":
            cases = {size_name(size): partial(measure_gossip, bench, size) for size in SIZES}
            bench.table(f"{table} {where}", "microseconds", cases, ("in place", "torch"), TARGET)
        elif table == "allreduce":
            cases = {size_name(size): partial(measure_allreduce, bench, size) for size in SIZES}
            bench.table(f"{table} {where}", "microseconds", cases, ("ours", "torch"))
        else:
            cases = {
                f"{count} of {size_name(size)}": partial(measure_model, bench, count, size)
                for count, size in MODELS
            }
            bench.table(
                f"An optimizer's exchange {where}", "microseconds", cases, ("ours", "torch")
            )
