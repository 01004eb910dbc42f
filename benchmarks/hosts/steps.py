"""Times a training step between hosts. The batch is one sample, so communication dominates."""

from functools import partial

from bluefog.topology import one_peer_exponential
from peers import all_libraries
from shaped import DEPTH, LINK, ROUNDS, WIDTH
from timing import WORLD, milliseconds, report
from trainers import at_bucket_sizes, at_their_best, checked_steps, mlp, ours, regression
from training import ALGORITHMS

if __name__ == "__main__":
    with all_libraries():
        wrappers, one_peer = at_bucket_sizes(1, 25), one_peer_exponential(WORLD.size)
        for name in ALGORITHMS:
            wrappers[name] = plain = partial(ours, algorithm=name, topology=one_peer)
            wrappers[f"{name}, bfloat16"] = partial(plain, compression="bfloat16")
        model = mlp(WIDTH, DEPTH)
        size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        steps = checked_steps(model, regression(1, WIDTH), wrappers)
        times = at_their_best(milliseconds(steps, ROUNDS))
        peers = {f"of {peer}'s": times[peer] for peer in ("DDP", "decent-dp")}
        rows = [
            (name, {"MiB": size, "step": time, **{of: time / it for of, it in peers.items()}})
            for name, time in times.items()
        ]
        report(f"A step at {LINK}", rows, unit="milliseconds")
