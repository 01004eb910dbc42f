"""Prints tables from the results that digits.py has written.

python benchmarks/digits_report.py out/digits.jsonl
"""

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

BASELINE, DEFAULT, SKEWED = "gradient_allreduce", "drift_corrected", "by label"
INNERS = "AdamW", "SGD"
#: SGD with `drift_correction=True`.
CORRECTED = "SGD, corrected"
#: The size of the job at which all settings run.
RANKS = 8


class Cell(NamedTuple):
    """Means over seeds."""

    #: In percent.
    accuracy: float
    #: By a rank in a step, in models.
    sent: float


#: By inner optimizer, split of the data, number of ranks and setting.
Table = dict[tuple[str, str, int, str], Cell]


def read(path: Path) -> Table:
    runs = defaultdict(list)
    for run in map(json.loads, path.read_text().splitlines()):
        inner, split, size, setting, _ = run["run"]
        runs[inner, split, size, setting].append((100 * run["accuracy"], run["sent"]))
    return {key: Cell(*map(mean, zip(*seeds, strict=True))) for key, seeds in runs.items()}


def markdown(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body, ""])


def default_against_baseline(table: Table) -> str:
    sizes = sorted({size for _, _, size, _ in table})
    rows = [["Default / allreduce", *(f"{size} ranks" for size in sizes)]]
    for inner, split in itertools.product(INNERS, [SKEWED, "shuffled"]):
        pairs = [[table[inner, split, n, name] for name in (DEFAULT, BASELINE)] for n in sizes]
        scores = [" / ".join(f"{cell.accuracy:.1f}" for cell in pair) for pair in pairs]
        rows.append([f"{inner}, {split}", *scores])
    rows.append(["Models sent", *(" / ".join(f"{c.sent:.2f}" for c in pair) for pair in pairs)])
    return markdown(rows)


def compared(table: Table) -> dict[str, list[Cell | None]]:
    """Each setting's cell for each inner optimizer, unless it refuses that."""
    settings = dict.fromkeys(setting for *_, setting in table)
    return {name: [table.get((i, SKEWED, RANKS, name)) for i in INNERS] for name in settings}


def all_settings(table: Table) -> str:
    rows = [["Setting", *INNERS, CORRECTED, f"Models sent, {' / '.join(INNERS)}"]]
    for setting, cells in compared(table).items():
        scores = [f"{cell.accuracy:.1f}" if cell else "refused" for cell in cells]
        corrected = table.get((CORRECTED, SKEWED, RANKS, setting))
        scores.append(f"{corrected.accuracy:.1f}" if corrected else "")
        sent = " / ".join(f"{cell.sent:.2f}" if cell else "-" for cell in cells)
        rows.append([f"`{setting}`", *scores, sent])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    options = parser.parse_args()
    table = read(options.results)
    print(default_against_baseline(table), all_settings(table), sep="\n")


if __name__ == "__main__":
    main()
