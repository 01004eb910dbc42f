"""Pictures of schedules. Importing this module imports matplotlib."""

import io
import math
from collections.abc import Sequence

import numpy as np

from bluefog import _native

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import FancyArrowPatch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "plotting needs matplotlib: pip install 'bluefog-rs[plot]'", name=error.name
    ) from error

_MAX_RANKS_ON_CIRCLE = 32
_MAX_COLUMNS = 4
_PANEL_INCHES = 3.4
_NOTEBOOK_DPI = 80


def plot_rounds(schedule: _native.Schedule, count: int, name: str) -> Figure:
    """A pyplot figure with a panel for each of the first `count` rounds."""
    rounds = [schedule.round(t) for t in range(count)]
    figure = pyplot.figure()
    _draw(figure, rounds, _title(schedule, count, name))
    return figure


def rounds_as_png(schedule: _native.Schedule, count: int, name: str) -> bytes:
    """The same picture, from a figure that pyplot never learns of and so never shows."""
    figure, png = Figure(), io.BytesIO()
    _draw(figure, [schedule.round(t) for t in range(count)], _title(schedule, count, name))
    figure.savefig(png, format="png", dpi=_NOTEBOOK_DPI)
    return png.getvalue()


def _title(schedule: _native.Schedule, count: int, name: str) -> str:
    title = f"{name}, size {schedule.size}"
    if schedule.period is None:
        return f"{title}, no period"
    return f"{title}, period {schedule.period}" if count != schedule.period else title


def _draw(figure: Figure, rounds: Sequence[_native.Graph], title: str) -> None:
    rows = math.ceil(len(rounds) / _MAX_COLUMNS)
    columns = math.ceil(len(rounds) / rows)
    figure.set_size_inches(columns * _PANEL_INCHES, rows * _PANEL_INCHES + 0.4)
    figure.set_layout_engine("constrained", hspace=0.08, wspace=0.08)
    figure.suptitle(title, wrap=True)
    for t, graph in enumerate(rounds):
        axes = figure.add_subplot(rows, columns, t + 1, aspect="equal")
        if len(rounds) > 1:
            axes.set_title(f"round {t}", fontsize="medium")
        if graph.size <= _MAX_RANKS_ON_CIRCLE:
            _draw_circle(axes, graph)
        else:
            _draw_pattern(axes, graph)


def _draw_circle(axes: Axes, graph: _native.Graph) -> None:
    """Ranks clockwise from the top, and one arrow for each pair that communicates."""
    angles = [math.tau * rank / graph.size for rank in range(graph.size)]
    places = [(math.sin(angle), math.cos(angle)) for angle in angles]
    diameter = min(20.0, 480 / graph.size)  # In points.
    links = {(sender, receiver) for sender, receiver, _ in graph.edges() if sender != receiver}
    for sender, receiver in sorted(links):
        both_ways = (receiver, sender) in links
        if both_ways and sender > receiver:
            continue
        arrow = FancyArrowPatch(
            places[sender],
            places[receiver],
            arrowstyle="<|-|>" if both_ways else "-|>",
            mutation_scale=diameter / 2,
            shrinkA=diameter / 2,
            shrinkB=diameter / 2,
            color="0.35",
            linewidth=0.8,
        )
        axes.add_patch(arrow)
    axes.scatter(np.sin(angles), np.cos(angles), s=diameter**2, color="C0", zorder=2)
    for rank, (x, y) in enumerate(places):
        axes.text(
            x, y, str(rank), color="white", size=diameter / 2, ha="center", va="center_baseline"
        )
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[], facecolor="0.96")
    axes.spines[:].set_visible(False)


def _draw_pattern(axes: Axes, graph: _native.Graph) -> None:
    """A dot for each edge, where `matrix` has its weight."""
    senders, receivers, _ = np.transpose(graph.edges())
    dot = max(0.7, 150 / graph.size)
    axes.plot(senders, receivers, "s", markersize=dot, markeredgewidth=0, rasterized=True)
    ends = (-0.5, graph.size - 0.5)
    axes.set(xlim=ends, ylim=ends[::-1], xlabel="sender", ylabel="receiver")
    axes.locator_params(nbins=4, integer=True)
