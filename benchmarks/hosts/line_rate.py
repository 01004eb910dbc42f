"""Times a two-way exchange between pairs of hosts, and an allreduce, against the link's rate."""

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

import bluefog.torch as bf
from exchange import peer_methods
from peers import Method, all_libraries, checked, sample
from shaped import BYTES_PER_SECOND, LINK, ROUNDS
from timing import WORLD, milliseconds, report, size_name

SIZES = (4, 1 << 20, 4 << 20, 16 << 20)
CHUNK = 60 << 10
PARTNER = WORLD.rank ^ 1


def gossip(x: Tensor) -> Tensor:
    weights = {PARTNER: 0.5}
    return bf.neighbor_allreduce(x, self_weight=0.5, src_weights=weights, dst_weights=[PARTNER])


def in_chunks(start: Tensor) -> Method:
    """mpi4py with messages below the eager limit, which is its best over TCP."""
    own, inbox = start.clone(), torch.empty_like(start)
    outgoing, incoming = ([it.numpy() for it in x.split(CHUNK // 4)] for x in (own, inbox))

    def exchange(_: Tensor) -> Tensor:
        requests = [WORLD.Irecv(chunk, PARTNER) for chunk in incoming]
        MPI.Request.Waitall(requests + [WORLD.Isend(chunk, PARTNER) for chunk in outgoing])
        return own.lerp_(inbox, 0.5)

    return exchange


def gloo_allreduce(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x.div_(WORLD.size)


def measure(size: int) -> dict[str, float]:
    start, samples = sample(WORLD.rank, size), [sample(rank, size) for rank in range(WORLD.size)]
    pairs: dict[str, Method] = {"ours": gossip, **peer_methods(start, PARTNER, PARTNER)}
    pairs["mpi4py in chunks"] = in_chunks(start)
    means: dict[str, Method] = {"our allreduce": bf.allreduce_, "Gloo's allreduce": gloo_allreduce}
    actions = checked(pairs, start, (start + samples[PARTNER]) / 2)
    actions |= checked(means, start, torch.stack(samples).mean(0))
    times = milliseconds(actions, ROUNDS)
    return times | {"the link": 1e3 * size / BYTES_PER_SECOND}


if __name__ == "__main__":
    with all_libraries():
        rows = ((size_name(size), measure(size)) for size in SIZES)
        report(f"An exchange at {LINK}", rows, [("the link", "ours")], "milliseconds")
