"""Times one averaging step on a directed ring: x <- (x + the left neighbour's x) / 2."""

import torch
import torch.distributed as dist
from torch import Tensor

import bluefog.torch as bf
from peers import Method, all_libraries, checked, chosen_sizes, sample
from timing import WORLD, medians, report, size_name

LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size


def peer_methods(start: Tensor, source: int, destination: int) -> dict[str, Method]:
    inbox = torch.empty_like(start)
    # mpi4py is fastest with numpy views that are made once.
    own = start.clone()
    own_array, inbox_array = own.numpy(), inbox.numpy()

    def with_mpi4py(_: Tensor) -> Tensor:
        WORLD.Sendrecv(own_array, destination, recvbuf=inbox_array, source=source)
        return own.lerp_(inbox, 0.5)

    def with_gloo(x: Tensor) -> Tensor:
        for request in (dist.irecv(inbox, source), dist.isend(x, destination)):
            assert request is not None
            request.wait()
        return x.lerp_(inbox, 0.5)

    return {"mpi4py": with_mpi4py, "Gloo": with_gloo}


def measure(size: int) -> dict[str, float]:
    start, theirs = sample(WORLD.rank, size), sample(LEFT, size)
    methods: dict[str, Method] = {
        "ours": bf.neighbor_allreduce,
        "in place": bf.neighbor_allreduce_,
        "with weights": lambda x: bf.neighbor_allreduce(
            x, self_weight=0.5, src_weights={LEFT: 0.5}, dst_weights=[RIGHT]
        ),
        **peer_methods(start, LEFT, RIGHT),
        "local pass": lambda x: x.lerp_(theirs, 0.5),
    }
    return medians(checked(methods, start, (start + theirs) / 2))


if __name__ == "__main__":
    with all_libraries():
        bf.set_topology(bf.RingGraph(WORLD.size, connect_style=2))
        rows = ((size_name(size), measure(size)) for size in chosen_sizes(__doc__))
        ratios = [("ours", "mpi4py"), ("ours", "local pass")]
        report(f"neighbor_allreduce at {WORLD.size} ranks", rows, ratios)
