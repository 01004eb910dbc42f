"""Prints tables and draws a plot from the results that plan.py has written.

`make bench-learning` runs both.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from digits_report import markdown
from links import LINKS, seconds_a_step
from plan import MAIN, RATES, SEEDS, SIZES, SPLITS, STUDIES, Results, best, read, tuning
from runs import BASELINE, DEFAULT, ONE_BIT, SETTINGS, STEPS_PER_TEST, Result, Run

#: The loss to reach is so much above allreduce's last.
MARGIN = 0.15


def mean(results: Results, run: Run) -> Result:
    """Over the seeds."""
    losses, sent = zip(*(results[run._replace(seed=seed)] for seed in SEEDS), strict=True)
    return Result(np.mean(losses, axis=0).tolist(), float(np.mean(sent)))


def row(results: Results, run: Run, settings: tuple[str, ...]) -> list[str]:
    """The first setting's loss, and how far above that each other one ends."""
    first, *others = (mean(results, run._replace(setting=it)).losses[-1] for it in settings)
    return [f"{first:.3f}", *(f"{other - first:+.3f}" for other in others)]


def rates(results: Results) -> str:
    rows = [["Learning rate", *map(str, RATES)]]
    for study in STUDIES:
        rows.append([", ".join(study), *(f"{results[it].losses[-1]:.3f}" for it in tuning(*study))])
    return markdown(rows)


def sizes(results: Results, first: Run) -> str:
    rows = [["Ranks and data", *MAIN]]
    for ranks, split in product(SIZES, SPLITS):
        run = first._replace(ranks=ranks, split=split)
        rows.append([f"{ranks}, {split}", *row(results, run, MAIN)])
    for ranks in SIZES:
        sent = (mean(results, first._replace(ranks=ranks, setting=it)).sent for it in MAIN)
        rows.append([f"Models sent at {ranks}", *(f"{it:.3f}" for it in sent)])
    return markdown(rows)


def changes(results: Results, first: Run) -> str:
    settings, third = (BASELINE, DEFAULT, ONE_BIT), first._replace(lr=first.lr / 3)
    rows = [["Change", *settings], ["A third of the rate", *row(results, third, settings)]]
    rows += [[", ".join(it), *row(results, best(results, *it), settings)] for it in STUDIES[1:]]
    plain = row(results, third, (BASELINE, "drift_correction=False"))[1]
    return f"{markdown(rows)}\nAt a third of the rate, drift_correction=False: {plain}\n"


def steps_to(goal: float, losses: list[float]) -> float | None:
    """Interpolated between two tests."""
    for place, (before, after) in enumerate(zip([np.inf, *losses], losses, strict=False)):
        if after <= goal:
            return STEPS_PER_TEST * (place + 1 - (goal - after) / (before - after))
    return None


def all_settings(results: Results, first: Run) -> str:
    goal = mean(results, first).losses[-1] + MARGIN
    rows = [["Setting", "Loss", "Models sent", f"Steps to {goal:.2f}"]]
    rows[0] += [f"Minutes at {name}" for name in LINKS]
    for setting in SETTINGS:
        losses, sent = mean(results, run := first._replace(setting=setting))
        cells = ["never", *"-" * len(LINKS)]
        if steps := steps_to(goal, losses):
            minutes = (steps * seconds_a_step(run, link) / 60 for link in LINKS.values())
            cells = [f"{steps:.0f}", *(f"{it:.1f}" for it in minutes)]
        rows.append([setting, f"{losses[-1]:.3f}", f"{sent:.3f}", *cells])
    return markdown(rows)


def plot(results: Results, first: Run) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for setting in SETTINGS:
        losses, sent = mean(results, first._replace(setting=setting))
        axes.plot(sent, losses[-1], "D" if setting in MAIN else "o", label=setting)
    axes.axhline(mean(results, first).losses[-1], color="C0", linewidth=0.8, linestyle="--")
    axes.set(xlabel="bytes that a rank sends in a step, in models", ylabel="held-out loss, nats")
    axes.set(xscale="log", title=f"A small GPT on {first.ranks} ranks")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = read(options.results)
    first = best(results, *STUDIES[0])
    print(rates(results), *(it(results, first) for it in (all_settings, changes, sizes)), sep="\n")
    plot(results, first).savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
