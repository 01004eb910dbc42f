"""Times allreduce in place against mpi4py and Gloo. We take the mean; they take only the sum."""

import torch
import torch.distributed as dist
from mpi4py import MPI

import bluefog.torch as bf
from peers import all_libraries, chosen_sizes, sample
from timing import WORLD, Action, medians, report, size_name


def measure(size: int) -> dict[str, float]:
    x = sample(WORLD.rank, size)
    array = x.numpy()
    actions: dict[str, Action] = {
        "ours": lambda: bf.allreduce_(x),
        "mpi4py": lambda: WORLD.Allreduce(MPI.IN_PLACE, array),
        "Gloo": lambda: dist.all_reduce(x),
    }
    total = torch.stack([sample(rank, size) for rank in range(WORLD.size)]).sum(0)
    for name, action in actions.items():
        x.copy_(sample(WORLD.rank, size))
        action()
        torch.testing.assert_close(x, total / WORLD.size if name == "ours" else total)
    # Repeated sums of anything else would overflow.
    x.zero_()
    return medians(actions)


if __name__ == "__main__":
    with all_libraries():
        rows = ((size_name(size), measure(size)) for size in chosen_sizes(__doc__))
        report(f"allreduce at {WORLD.size} ranks", rows, [("ours", "mpi4py"), ("ours", "Gloo")])
