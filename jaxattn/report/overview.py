"""A whole sweep in one figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from jaxattn.analysis.seeds import by_condition
from jaxattn.analysis.setting_names import describe_settings
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.dynamics import (
    plot_behaviour,
    plot_head_paths,
    plot_head_scores,
    plot_result,
    plot_strategies,
)
from jaxattn.report.results import panel_names
from jaxattn.report.style import NotebookFigure, escape_math, grid, remove_legend
from jaxattn.report.transitions import plot_transitions

_MAX_COLUMNS = 6
_MAX_RESULTS = 6


def plot_overview(metrics: xr.Dataset, timelines: Sequence[Timeline], axes: Any = None) -> Figure:
    """Plot a whole sweep: a column for each of up to six members, above all their transitions.

    A column holds `plot_behaviour`, `plot_head_scores` for each of the two scores, and
    `plot_head_paths`. If the run has no scores, it holds only the first. A new figure also has
    any `plot_strategies`, and `plot_result` for the loss and up to five results of other probes.
    Below the columns is `plot_transitions`. Of more than six members, an evenly spread choice is
    shown, with the first seed of each setting.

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
    shown = _representatives(timelines)
    has_scores = "positional" in metrics and "symbolic" in metrics
    is_new = axes is None
    results = []
    if is_new:
        results = panel_names(metrics)[:_MAX_RESULTS]
        if "strategy_weight" in metrics:
            results.insert(0, "strategy_weight")
    heights = [1.0] + [0.8] * len(results)
    if has_scores:
        heights += [1, 1, 1.25]
    if is_new:
        axes = _new_axes(heights, len(shown))
    rows, (bottom,) = grid(axes, len(heights), len(shown), more=1)

    for column, timeline in zip(rows.T, shown, strict=True):
        separator = "\n" if len(timeline.settings) > 2 else ", "
        title = describe_settings(timeline.settings, separator)
        column[0].set_title(escape_math(title), fontsize="medium")
        plot_behaviour(metrics, timeline, column[0])
        for name, ax in zip(results, column[1:], strict=False):
            if name == "strategy_weight":
                plot_strategies(metrics, timeline, ax)
            else:
                plot_result(metrics, timeline, name, ax)
        if has_scores:
            plot_head_scores(metrics, timeline, "positional", column[-3])
            plot_head_scores(metrics, timeline, "symbolic", column[-2])
            plot_head_paths(metrics, timeline.member, column[-1])
    for index, row in enumerate(rows):
        # The symbolic scores have the same legend as the positional ones above them.
        is_symbolic = has_scores and index == len(rows) - 2
        _share_labels(row, with_legend=not is_symbolic)
    if is_new:
        _hide_repeated_ticks(rows, rows_by_step=rows[:-1] if has_scores else rows)
    return plot_transitions(timelines, bottom)


def _new_axes(heights: Sequence[float], columns: int) -> list[Any]:
    rows = len(heights)
    size = (2.7 * columns + 2.6, 2 * sum(heights) + 2.6)
    figure = NotebookFigure(figsize=size, layout="constrained")
    places = figure.add_gridspec(rows + 1, columns, height_ratios=[*heights, 1.1])
    cells = [places[cell] for cell in np.ndindex(rows, columns)]
    return [figure.add_subplot(place) for place in (*cells, places[rows, :])]


def _hide_repeated_ticks(rows: np.ndarray, rows_by_step: np.ndarray) -> None:
    """Leave out ticks that repeat those below or to the left. They take long to draw."""
    for ax in rows_by_step[:-1].flat:
        ax.xaxis.set_visible(False)
    for row in rows:
        for ax in row[1:]:
            if ax.get_ylim() == row[0].get_ylim():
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
        remove_legend(ax)
        if ax is not row[0]:
            ax.set_ylabel("")
    if with_legend and entries:
        row[-1].legend(
            entries.values(),
            entries.keys(),
            frameon=False,
            fontsize="small",
            loc="upper left",
            bbox_to_anchor=(1.02, 1.05),
        )
