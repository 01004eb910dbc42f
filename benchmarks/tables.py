"""Prints benchmark results as Markdown tables, and saves them for plots.py and projection.py."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Rows = Iterable[tuple[str, Mapping[str, float]]]
Table = dict[str, dict[str, float]]

#: The cluster's hosts, and the rates of their links in Mbit/s.
HOSTS, RATES = 4, (1000, 100)
#: A line for each table of every run.
KEPT = Path(os.environ.get("BENCH_TABLES") or Path(__file__).parents[1] / "out/speed.jsonl")


def link_name(rate: int) -> str:
    return f"{rate} Mbit/s"


def _cell(value: float) -> str:
    return f"{value:,.{(abs(value) < 100) + (abs(value) < 1)}f}"


def publish(title: str, rows: Rows, ratios: Sequence[tuple[str, str]] = (), unit: str = "") -> None:
    """Print each row as it comes, with a column for each pair of columns in `ratios`."""
    print(f"\n{title}{unit and f', in {unit}'}\n")
    table: Table = {}
    for label, values in rows:
        if not table:
            columns = ["", *values, *(f"{ours} / {theirs}" for ours, theirs in ratios)]
            print(f"| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")
        table[label] = dict(values)
        cells = [*map(_cell, values.values()), *(f"{values[a] / values[b]:.2f}" for a, b in ratios)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    KEPT.parent.mkdir(parents=True, exist_ok=True)
    with KEPT.open("a") as file:
        print(json.dumps([title, table]), file=file)


def kept() -> dict[str, Table]:
    """The last table of each title."""
    return dict(map(json.loads, KEPT.read_text().splitlines() if KEPT.exists() else []))


def latest(title: str) -> Table:
    if title not in (tables := kept()):
        raise SystemExit(f"error: {KEPT} has no {title!r}; run make bench and make bench-cluster")
    return tables[title]
