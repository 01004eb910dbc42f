"""Prints the table, and draws the plot, of what digits.py has found.

python benchmarks/digits_report.py out/digits.jsonl out/algorithms.png
"""

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator, PercentFormatter

BASELINE = "gradient_allreduce"


class Cell(NamedTuple):
    """Means over seeds."""

    #: In percent.
    accuracy: float
    #: By a rank in a step, in models.
    sent: float


#: By model, number of ranks and setting.
Table = dict[tuple[str, int, str], Cell]


def read(path: Path) -> Table:
    runs = defaultdict(list)
    for run in map(json.loads, path.read_text().splitlines()):
        model, size, setting, _ = run["run"]
        runs[model, size, setting].append((100 * run["accuracy"], run["sent"]))
    return {key: Cell(*map(mean, zip(*seeds, strict=True))) for key, seeds in runs.items()}


def axes_of(table: Table) -> tuple[list[str], list[int], list[str]]:
    """The models, the numbers of ranks, and the settings with the baseline first."""
    models, sizes, settings = (list(dict.fromkeys(column)) for column in zip(*table, strict=True))
    return models, sorted(sizes), sorted(settings, key=lambda setting: setting != BASELINE)


def markdown(table: Table) -> str:
    models, sizes, settings = axes_of(table)
    ranks = " / ".join(map(str, sizes))
    rows = [["Setting", *(f"{title}, {ranks} ranks" for title in ["Models sent", *models])]]
    for setting in settings:
        cells = [[table.get((model, size, setting)) for size in sizes] for model in models]
        sent = [f"{cell.sent:.2f}" if cell else "-" for cell in cells[0]]
        scores = [[f"{cell.accuracy:.1f}" if cell else "-" for cell in row] for row in cells]
        rows.append([f"`{setting}`", *map(" / ".join, [sent, *scores])])
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def plot(table: Table) -> Figure:
    models, sizes, settings = axes_of(table)
    figure = Figure(figsize=(3.2 * len(sizes) + 3, 3.2 * len(models)), layout="constrained")
    grid = figure.subplots(len(models), len(sizes), sharex=True, sharey="row", squeeze=False)
    styles = dict(zip(settings, itertools.product("o^sD", range(10)), strict=False))
    for (model, size, setting), cell in table.items():
        axes, (marker, colour) = grid[models.index(model), sizes.index(size)], styles[setting]
        share = min(cell.accuracy, 99.9) / 100
        axes.plot(cell.sent, share, marker, color=f"C{colour}", label=setting, alpha=0.8)
        if setting == BASELINE:
            axes.axhline(share, color=f"C{colour}", linewidth=0.8, linestyle="--")
            axes.set(title=f"{model}, {size} ranks", xscale="log", yscale="logit")
            axes.yaxis.set(
                major_locator=FixedLocator([0.1, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99]),
                major_formatter=PercentFormatter(1, decimals=0),
                minor_locator=NullLocator(),
            )
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.grid(alpha=0.3)
    figure.supxlabel("bytes that a rank sends in a step, in models")
    figure.supylabel("test accuracy")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    table = read(options.results)
    print(markdown(table))
    plot(table).savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
