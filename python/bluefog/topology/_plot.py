"""Pictures of schedules. Importing this module imports matplotlib."""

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


def plot_rounds(rounds: Sequence[_native.Graph], title: str) -> Figure:
    """A figure with a panel for each round."""
    columns = min(len(rounds), _MAX_COLUMNS)
    rows = math.ceil(len(rounds) / columns)
    inches = (columns * _PANEL_INCHES, rows * _PANEL_INCHES + 0.4)
    figure = pyplot.figure(figsize=inches, layout="constrained")
    figure.suptitle(title)
    for t, graph in enumerate(rounds):
        axes = figure.add_subplot(rows, columns, t + 1, aspect="equal")
        if len(rounds) > 1:
            axes.set_title(f"round {t}", fontsize="medium")
        if graph.size <= _MAX_RANKS_ON_CIRCLE:
            _draw_circle(axes, graph)
        else:
            _draw_pattern(axes, graph)
    return figure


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
    axes.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
    axes.set_axis_off()


def _draw_pattern(axes: Axes, graph: _native.Graph) -> None:
    """A dot for each edge, where `matrix` has its weight."""
    senders, receivers, _ = np.transpose(graph.edges())
    dot = max(0.7, 150 / graph.size)
    axes.plot(senders, receivers, "s", markersize=dot, markeredgewidth=0, rasterized=True)
    ends = (-0.5, graph.size - 0.5)
    axes.set(xlim=ends, ylim=ends[::-1], xlabel="sender", ylabel="receiver")
    axes.locator_params(nbins=4, integer=True)
