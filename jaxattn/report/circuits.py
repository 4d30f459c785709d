"""A circuit as a graph, and its edges through training."""

import re

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.bands import draw_phases
from jaxattn.report.colours import CONTROL_COLOUR
from jaxattn.report.style import colour, figure_of, legend, prepare_axes

Edge = tuple[str, str]
Place = tuple[float, int]
_PART_COLOURS = {"query": colour(1), "key": colour(2), "value": colour(0)}
_PART_BENDS = {"query": 0.15, "key": -0.15}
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
    edges = _strongest(effects, most)
    if "in_circuit" in results:
        is_kept = checks.only_axes(results.in_circuit, "source", "target") == 1
        edges = _strongest(effects.where(is_kept), effects.size)
    ax = prepare_axes(ax, (4.5, 4))

    used = {name.partition(".")[0] for edge in edges for name in edge}
    nodes = [*effects.dropna("source", how="all").source.values, "readout"]
    if len(nodes) > _MOST_NODES:
        nodes = list(used or _ENDS)
    places = _places(nodes)
    labels = {}
    for node, (x, y) in places.items():
        shade = "black" if node in used else "#BBBBBB"
        box = {"boxstyle": "round", "fc": "white", "ec": shade}
        labels[node] = ax.text(x, y, node, ha="center", va="center", size=8, c=shade, bbox=box)
    _draw_arrows(ax, edges, labels)

    for part, shade in _PART_COLOURS.items():
        ax.plot([], [], color=shade, label=part)
    top = max(y for _, y in places.values())
    ax.set(xlim=(-0.6, 0.6), ylim=(-0.4, top + 0.4))
    ax.set_axis_off()
    if "in_circuit" in results and not edges:
        note = "no circuit: the whole effect is within noise"
        ax.text(0.5, 1, note, transform=ax.transAxes, ha="center", va="top", size=8)
    legend(ax, loc="lower left", handlelength=1)
    return figure_of(ax)


def _draw_arrows(ax: Axes, edges: dict[Edge, float], labels: dict[str, Text]) -> None:
    largest = max([1e-30, *map(abs, edges.values())])
    for (source, target), effect in edges.items():
        node, _, part = target.partition(".")
        from_x, from_y = labels[source].get_position()
        to_x, to_y = labels[node].get_position()
        bend = _PART_BENDS.get(part, 0.0)
        if from_x == to_x and to_y - from_y > 1:
            bend += 0.3  # So as not to run through the nodes between.
        arrow = {
            "arrowstyle": "-|>",
            "color": _PART_COLOURS.get(part, colour(7)),
            "lw": 0.4 + 3.5 * abs(effect) / largest,
            "ls": "--" if effect < 0 else "-",
            "connectionstyle": f"arc3,rad={bend}",
            "patchA": labels[source].get_bbox_patch(),
            "patchB": labels[node].get_bbox_patch(),
        }
        ax.annotate("", xy=(to_x, to_y), xytext=(from_x, from_y), arrowprops=arrow, zorder=2)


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
    results = checks.select_variables(results, ["edge_effect", "edge_gap"], "edges")
    results = checks.one_member(results, timeline.member)
    results = checks.only_axes(results, "step", "source", "target")
    effects = results.edge_effect
    checks.require_values(effects)
    ax = prepare_axes(ax)
    draw_phases(ax, timeline, in_legend=False)

    strongest = _strongest(abs(effects).max("step"), most)
    others = effects.copy()
    for index, (source, target) in enumerate(strongest):
        ax.plot(
            results.step,
            effects.loc[:, source, target],
            "-" if index < 7 else "--",
            color=colour(index % 7),  # The eighth colour is the grey of the other edges.
            label=f"{source} → {target}",
        )
        others.loc[:, source, target] = np.nan
    ax.fill_between(
        results.step,
        others.min(["source", "target"]),
        others.max(["source", "target"]),
        color=CONTROL_COLOUR,
        alpha=0.4,
        lw=0,
        label="other edges",
    )
    ax.plot(results.step, results.edge_gap, ":", color="black", label="the whole input")
    ax.set_ylabel("edge effect")
    legend(ax, loc="upper left")
    return figure_of(ax)


def _strongest(effects: xr.DataArray, most: int) -> dict[Edge, float]:
    if not isinstance(most, int | np.integer) or most < 1:
        raise InputError(f"most must be a number of edges, from 1, not {most!r:.40}.")
    ranked = effects.to_series().dropna().sort_values(key=abs, ascending=False)
    return ranked.iloc[:most].to_dict()


def _places(nodes: list[str]) -> dict[str, Place]:
    """A row for each layer's heads and one for its MLP, in the order in which they run."""
    rows: dict[float, list[str]] = {}
    for node in sorted(nodes, key=_depth_and_head):
        depth, _ = _depth_and_head(node)
        rows.setdefault(depth, []).append(node)
    places = {}
    for height, row in enumerate(rows.values()):
        for column, node in enumerate(row):
            places[node] = ((column + 0.5) / len(row) - 0.5, height)
    return places


def _depth_and_head(node: str) -> tuple[float, int]:
    """A layer's MLP lies halfway between its heads and the next layer's."""
    if node == "embedding":
        return -1, 0
    match = re.fullmatch(r"L(\d+)(?:H(\d+)|MLP)", node)
    if not match:
        return np.inf, 0
    layer, head = match.groups()
    if head is None:
        return int(layer) + 0.5, 0
    return int(layer), int(head)
