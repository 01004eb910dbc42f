"""Measures the time that each library adds to a step of a 25M-parameter MLP, on one host."""

from functools import partial

from peers import all_libraries
from timing import WORLD, milliseconds, report
from trainers import at_bucket_sizes, at_their_best, checked_steps, mlp, ours, regression

WIDTH, DEPTH, BATCH = 2048, 6, 64
ALGORITHMS = ("drift_corrected", "adapt_with_combine", "adapt_then_combine")

if __name__ == "__main__":
    with all_libraries():
        wrappers = at_bucket_sizes(10, 25, 200)
        wrappers |= {name: partial(ours, algorithm=name) for name in ALGORITHMS}
        steps = checked_steps(mlp(WIDTH, DEPTH), regression(BATCH, WIDTH), wrappers)
        times = at_their_best(milliseconds(steps))
        added = {name: time - times["alone"] for name, time in times.items()}
        best = min(added["DDP"], added["decent-dp"])
        rows = [
            (name, {"step": time, "added": added[name], "of the better peer's": added[name] / best})
            for name, time in times.items()
        ]
        report(f"A step of the MLP at {WORLD.size} ranks", rows, unit="milliseconds")
