"""A circuit as a graph, and its edges through training."""

import re

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.bands import draw_phases
from jaxattn.report.colours import CONTROL_COLOUR
from jaxattn.report.style import colour, figure_of, legend, prepare_axes

Edge = tuple[str, str]
_PARTS = {"query": (1, 0.25), "key": (2, -0.25), "value": (0, 0.0)}  # A colour, and a bend.
_ENDS = ("embedding", "readout")
_MOST_NODES = 40  # Of more, only those in the circuit are drawn.


def plot_circuit(
    results: xr.Dataset | checks.ProbeResults, most: int = 12, ax: Axes | None = None
) -> Figure:
    """Draw one model's circuit as a graph, from the embedding up to the readout.

    An arrow's width is its edge's effect, and its colour says whether it enters a query, a key or a
    value. It is dashed if the effect is negative. Parts outside the circuit are grey.

    Args:
        results: Those of the probe `circuit` or `edges`, for one member at one step.
        most: How many of the strongest edges to draw, if the results hold no circuit.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    results = checks.dataset(results)
    effects = checks.select_variables(results, ["edge_effect"], "edges").edge_effect
    effects = checks.only_axes(effects, "source", "target")
    checks.require_values(effects)
    shown = _strongest(effects, most)
    if "in_circuit" in results:
        is_kept = checks.only_axes(results.in_circuit, "source", "target") == 1
        shown = _strongest(effects.where(is_kept), effects.size)
    ax = prepare_axes(ax, (4.5, 4))
    used = {name.partition(".")[0] for edge in shown for name in edge}
    everything = [*effects.dropna("source", how="all").source.values, "readout"]
    places = _places(everything if len(everything) <= _MOST_NODES else list(used or _ENDS))
    labels = {}
    for node, place in places.items():
        shade = "black" if node in used else "#BBBBBB"
        box = {"boxstyle": "round", "fc": "white", "ec": shade}
        labels[node] = ax.text(*place, node, ha="center", va="center", size=8, c=shade, bbox=box)
    reach = max([1e-30, *map(abs, shown.values())])
    for (source, target), effect in shown.items():
        node, _, part = target.partition(".")
        index, bend = _PARTS.get(part, (7, 0.0))
        (x, y) = places[source]
        (to_x, to_y) = places[node]
        around = 0.3 * (x == to_x and to_y - y > 1)  # So as not to run through the parts between.
        arrow = {
            "arrowstyle": "-|>",
            "color": colour(index),
            "lw": 0.4 + 3.5 * abs(effect) / reach,
            "ls": "--" if effect < 0 else "-",
            "connectionstyle": f"arc3,rad={bend * 0.6 + around}",
            "patchA": labels[source].get_bbox_patch(),
            "patchB": labels[node].get_bbox_patch(),
        }
        ax.annotate("", places[node], places[source], arrowprops=arrow, zorder=2)
    for part, (index, _) in _PARTS.items():
        ax.plot([], [], color=colour(index), label=part)
    ax.set(xlim=(-0.6, 0.6), ylim=(-0.4, max(y for _, y in places.values()) + 0.4))
    ax.set_axis_off()
    if "in_circuit" in results and not shown:
        note = "no circuit: the whole effect is within noise"
        ax.text(0.5, 1, note, transform=ax.transAxes, ha="center", va="top", size=8)
    legend(ax, loc="lower left", handlelength=1)
    return figure_of(ax)


def plot_edges(
    results: xr.Dataset, timeline: Timeline, most: int = 8, ax: Axes | None = None
) -> Figure:
    """Plot the effects of one member's strongest edges through training, over its phases.

    A grey band holds all the other edges, and the dotted line is the effect of the whole
    counterfactual.

    Args:
        results: Those of the probe `edges` through training, as from `run.replay("edges")`.
        timeline: The timeline of the member to show, such as `run.phases()[0]`.
        most: How many edges get a line: those whose effect is largest at any step.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(results)
    checks.require(timeline, Timeline, "timeline")
    own = checks.select_variables(results, ["edge_effect", "edge_gap"], "edges")
    own = checks.only_axes(checks.one_member(own, timeline.member), "step", "source", "target")
    checks.require_values(own.edge_effect)
    ax = prepare_axes(ax)
    rest = own.edge_effect.copy()
    draw_phases(ax, timeline, in_legend=False)
    for index, (source, target) in enumerate(_strongest(abs(rest).max("step"), most)):
        line = own.edge_effect.loc[:, source, target]
        label = f"{source} → {target}"
        ax.plot(own.step, line, "-" if index < 7 else "--", color=colour(index % 7), label=label)
        rest.loc[:, source, target] = np.nan
    low = rest.min(["source", "target"])
    high = rest.max(["source", "target"])
    ax.fill_between(own.step, low, high, color=CONTROL_COLOUR, alpha=0.4, lw=0, label="other edges")
    ax.plot(own.step, own.edge_gap, ":", color="black", label="the whole input")
    ax.set_ylabel("edge effect")
    legend(ax, loc="upper left")
    return figure_of(ax)


def _strongest(effects: xr.DataArray, most: int) -> dict[Edge, float]:
    if not isinstance(most, int | np.integer) or most < 1:
        raise InputError(f"most must be a number of edges, from 1, not {most!r:.40}.")
    return effects.to_series().dropna().sort_values(key=abs, ascending=False).iloc[:most].to_dict()


def _places(nodes: list[str]) -> dict[str, tuple[float, int]]:
    """A row for each layer's heads and one for its MLP, in the order in which they run."""

    def order(node: str) -> tuple[tuple[float, bool], int]:
        found = re.fullmatch(r"L(\d+)(?:H(\d+)|MLP)", node)
        if not found:
            return (-1 if node == "embedding" else np.inf, False), 0
        return (int(found[1]), found[2] is None), int(found[2] or 0)

    rows: dict[tuple, list[str]] = {}
    for node in sorted(nodes, key=order):
        rows.setdefault(order(node)[0], []).append(node)
    return {
        node: ((at + 0.5) / len(row) - 0.5, height)
        for height, row in enumerate(rows.values())
        for at, node in enumerate(row)
    }
