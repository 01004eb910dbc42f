"""Chooses the runs, and performs those that the results' file does not have yet.

PYTHONPATH=examples python benchmarks/learning/plan.py out/learning.jsonl
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import texts
from runs import BASELINE, DEFAULT, ONE_BIT, SETTINGS, Result, Run, perform

RATES = 0.0075, 0.015, 0.03, 0.06
SIZES, SPLITS, SEEDS = (4, 8, 16), ("by source", "shuffled"), range(3)
#: The inner optimizers and texts. The methods were developed on the first.
STUDIES = ("AdamW", "manuals"), ("Muon", "manuals"), ("AdamW", "other")
#: These run in every study, and in the first also at every size and split.
MAIN = BASELINE, "PowerSGD", DEFAULT, ONE_BIT

Results = dict[Run, Result]


def read(path: Path) -> Results:
    # The last line is incomplete if the benchmark was stopped while it wrote.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {Run(*run): Result(*result) for run, result in map(json.loads, lines)}


def tuning(inner: str, text: str) -> list[Run]:
    return [Run(BASELINE, lr, inner=inner, text=text) for lr in RATES]


def best(results: Results, inner: str, text: str) -> Run:
    """The baseline at its best learning rate."""
    return min(tuning(inner, text), key=lambda run: results[run].losses[-1])


def comparisons(results: Results) -> Iterator[Run]:
    first, *others = (best(results, *study) for study in STUDIES)
    for seed in SEEDS:
        yield from (first._replace(setting=name, seed=seed) for name in SETTINGS)
        for name in (BASELINE, DEFAULT, ONE_BIT, "drift_correction=False"):
            yield first._replace(setting=name, lr=first.lr / 3, seed=seed)
        for other, name in product(others, (BASELINE, DEFAULT, ONE_BIT)):
            yield other._replace(setting=name, seed=seed)
    for seed, ranks, split, name in product(SEEDS, SIZES, SPLITS, MAIN):
        yield first._replace(setting=name, ranks=ranks, split=split, seed=seed)


def complete(runs: Iterable[Run], path: Path, workers: int) -> None:
    done = read(path)
    missing = [run for run in dict.fromkeys(runs) if run not in done]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context) as pool, path.open("a") as file:
        file.truncate(path.read_bytes().rfind(b"\n") + 1)
        for place, (run, result) in enumerate(
            zip(missing, pool.map(perform, missing), strict=True)
        ):
            print(json.dumps([run, result]), file=file, flush=True)
            print(f"{place + 1} of {len(missing)}:", *run, f"{result.losses[-1]:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at a time")
    options = parser.parse_args()
    path, workers = options.results, options.workers
    path.parent.mkdir(parents=True, exist_ok=True)
    for _, text in STUDIES:
        texts.read(text)
    complete((run for study in STUDIES for run in tuning(*study)), path, workers)
    chosen = (run for run in comparisons(read(path)) if run.setting in options.settings)
    complete(chosen, path, workers)


if __name__ == "__main__":
    main()
