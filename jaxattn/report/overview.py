"""A whole sweep in one figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from jaxattn.analysis.last_results import further_results
from jaxattn.analysis.seeds import by_condition
from jaxattn.analysis.timeline import Timeline, describe_settings
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.dynamics import plot_behaviour, plot_head_paths, plot_head_scores, plot_result
from jaxattn.report.style import NotebookFigure, escape_math, grid
from jaxattn.report.transitions import plot_transitions

_MAX_COLUMNS = _MAX_RESULTS = 6


def plot_overview(metrics: xr.Dataset, timelines: Sequence[Timeline], axes: Any = None) -> Figure:
    """Plot a whole sweep: a column for each of up to six members, above all their transitions.

    A column holds `plot_behaviour`, `plot_head_scores` for each of the two scores, and
    `plot_head_paths`. If the run has no scores, it holds only the first. A new figure also has
    `plot_result` for the loss, and for up to five results of other probes. Below the columns is
    `plot_transitions`. Of more than six members, an evenly spread choice is shown, with the first
    seed of each setting.

    Args:
        metrics: Results through training, such as `run.metrics`.
        timelines: The members' timelines, from `run.phases()`.
        axes: The axes to draw in: those of the columns, row by row, and then one more for the
            transitions. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(metrics)
    checks.require(metrics, xr.Dataset, "metrics")
    timelines = checks.timeline_list(timelines)
    if not timelines:
        raise InputError("plot_overview needs at least one timeline, as in run.phases().")
    column_members = _representatives(timelines)
    has_scores = "positional" in metrics and "symbolic" in metrics
    curves = [str(name) for name, values in metrics.items() if "step" in values.dims]
    results = further_results(curves)[:_MAX_RESULTS] if axes is None else []
    heights = [1, *[0.8] * len(results), *([1, 1, 1.25] if has_scores else [])]
    shape = len(heights), len(column_members)
    is_new = axes is None
    axes, (bottom,) = grid(_new_axes(heights, shape[1]) if is_new else axes, *shape, more=1)

    for column, timeline in zip(axes.T, column_members, strict=True):
        title = describe_settings(timeline.settings, "\n" if len(timeline.settings) > 2 else ", ")
        column[0].set_title(escape_math(title), fontsize="medium")
        plot_behaviour(metrics, timeline, column[0])
        for name, ax in zip(results, column[1:], strict=False):
            plot_result(metrics, timeline, name, ax)
        if has_scores:
            plot_head_scores(metrics, timeline, "positional", column[-3])
            plot_head_scores(metrics, timeline, "symbolic", column[-2])
            plot_head_paths(metrics, timeline.member, column[-1])
    for index, row in enumerate(axes):
        _share_labels(row, with_legend=not has_scores or index != len(axes) - 2)
    if is_new:
        _label_outer_axes(axes[:-1] if has_scores else axes, axes)
    return plot_transitions(timelines, bottom)


def _new_axes(heights: Sequence[float], columns: int) -> list[Any]:
    rows = len(heights)
    size = (2.7 * columns + 2.6, 2 * sum(heights) + 2.6)
    figure = NotebookFigure(figsize=size, layout="constrained")
    places = figure.add_gridspec(rows + 1, columns, height_ratios=[*heights, 1.1])
    cells = [places[cell] for cell in np.ndindex(rows, columns)]
    return [figure.add_subplot(place) for place in (*cells, places[rows, :])]


def _label_outer_axes(by_step: Any, rows: Any) -> None:
    """Leave out ticks that repeat those below or to the left. They take long to draw."""
    for ax in by_step[:-1].flat:
        ax.xaxis.set_visible(False)
    for row in rows:
        for ax in (ax for ax in row[1:] if ax.get_ylim() == row[0].get_ylim()):
            ax.yaxis.set_visible(False)


def _representatives(timelines: Sequence[Timeline]) -> Sequence[Timeline]:
    """Choose up to six members to show: the first seed of each condition, evenly thinned."""
    if len(timelines) <= _MAX_COLUMNS:
        return timelines
    firsts = [members[0] for _, members in by_condition(timelines)]
    pool = firsts if len(firsts) > 1 else timelines
    picks = np.linspace(0, len(pool) - 1, min(len(pool), _MAX_COLUMNS)).round().astype(int)
    return [pool[pick] for pick in picks]


def _share_labels(row: Any, with_legend: bool) -> None:
    entries: dict[str, Any] = {}
    for ax in row:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if ax.get_legend():
            ax.get_legend().remove()
        if ax is not row[0]:
            ax.set_ylabel("")
    if with_legend and entries:
        placement = {"loc": "upper left", "bbox_to_anchor": (1.02, 1.05)}
        row[-1].legend(entries.values(), entries, frameon=False, fontsize="small", **placement)
