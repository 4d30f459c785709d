"""Every head of one model at one moment: a pretrained model, or one member and step of a run."""

from collections.abc import Sequence
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.timeline import Timeline
from jaxattn.report import checks
from jaxattn.report.dynamics import draw_controls, plot_head_paths, plot_head_scores
from jaxattn.report.maps import plot_map
from jaxattn.report.style import (
    colour,
    figure_of,
    grid,
    legend,
    panels,
    prepare_axes,
    remove_legend,
    score_limits,
)

_SCORES = ("positional", "symbolic")


def plot_head_plane(scores: xr.Dataset | checks.ProbeResults, ax: Axes | None = None) -> Figure:
    """Plot each head as a dot at its positional and symbolic score, coloured by layer.

    Grey crosses are the shuffled controls. A head that stands clear of its own has a black edge.

    Args:
        scores: Results of the `Scores` probe, called directly or replayed, or of `jaxattn.score`.
            Every member and step in them gets its dots, so select one of each for a single model.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    results = checks.dataset(scores)
    scores = checks.select_variables(results, _SCORES, "scores")
    scores = checks.with_axes(scores, "layer")
    ax = prepare_axes(ax, (4.2, 3.4))
    heads = scores.to_dataframe().reset_index()
    dots = ax.scatter(heads.positional, heads.symbolic, s=16, c=heads.layer, alpha=0.85, lw=0)
    bar = figure_of(ax).colorbar(dots, ax=ax, label="layer")
    bar.ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    draw_controls(ax, results, size=18)
    legend(ax, loc="lower left")
    limits = score_limits(ax)
    ax.set(xlim=limits, ylim=limits, xlabel="positional score", ylabel="symbolic score")
    return figure_of(ax)


def plot_frequencies(scores: xr.Dataset | checks.ProbeResults, ax: Axes | None = None) -> Figure:
    """Plot the scores of each RoPE plane, and its share of the logit, against the plane's angle.

    The lines are means over all the heads in the results. To see one head, select it first.
    Dotted lines are the shuffled controls, if the results have them.

    Args:
        scores: Results of the `PlaneScores` probe for one model, or of `jaxattn.score`. They may
            come from a direct call, or be one member and step of a replay.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    labels = {
        "plane_positional": "positional",
        "plane_symbolic": "symbolic",
        "plane_share": "share of the logit",
    }
    scores = checks.dataset(scores)
    checks.select_variables(scores, [*labels, "plane_angle"], "plane_scores")
    ax = prepare_axes(ax)
    angles = checks.only_axes(scores.plane_angle, "plane")
    for index, (name, label) in enumerate(labels.items()):
        means = _mean_by_plane(scores[name])
        ax.plot(angles, means, "o-", markersize=3, color=colour(index), label=label)
        if f"{name}_shuffled" in scores:
            control = _mean_by_plane(scores[f"{name}_shuffled"])
            control_label = "shuffled" if name == "plane_share" else ""
            ax.plot(angles, control, ":", color=colour(index), label=control_label)
    ax.set_xscale("log" if (angles > 0).all() else "linear")
    ax.set(ylim=score_limits(ax), xlabel="the plane's radians per token", ylabel="score")
    legend(ax)
    return figure_of(ax)


def _mean_by_plane(values: xr.DataArray) -> xr.DataArray:
    return values.mean([dim for dim in values.dims if dim != "plane"])


def plot_scores(scores: xr.Dataset | checks.ProbeResults, axes: Any = None) -> Figure:
    """Plot all the positional and symbolic scores of a model, in up to three rows of three panels.

    The first row has `plot_head_plane`, and a map of each score by layer and head. If the results
    have scores by plane, a row of `plot_frequencies` follows: for all heads, the most positional
    and the most symbolic. If they have steps, those rows show the last step, and a final row shows
    the heads through training.

    Args:
        scores: Results of `jaxattn.score`, or of the `Scores` probe, called directly or replayed.
            For the row of planes, join the direct results of `Scores` and `PlaneScores` with `|`.
            Of several members, the first is shown, and named above the first panel.
        axes: The axes to draw in, three for each row. By default a new figure is made.

    Returns:
        The figure.
    """
    scores = checks.dataset(scores)
    checks.select_variables(scores, _SCORES, "scores")
    is_trajectory = "step" in scores.dims
    has_planes = "plane_angle" in scores
    scores = checks.with_axes(scores, "layer", "head")
    last = scores
    if is_trajectory:
        scores = checks.with_axes(scores, "member")
        if not scores.positional.size:
            checks.require_values(scores.positional)
        last = scores.isel(member=0, step=-1)
    maps = checks.only_axes(last[list(_SCORES)], "layer", "head")

    row_count = 1 + has_planes + is_trajectory
    if axes is None:
        _, axes = panels(row_count, 3)
    rows, _ = grid(axes, row_count, 3)
    plot_head_plane(last, rows[0, 0])
    if is_trajectory and scores.sizes["member"] > 1:
        title = f"member {int(last.member)}, step {int(last.step)}"
        rows[0, 0].set_title(title, fontsize="medium")
    for name, ax in zip(_SCORES, rows[0, 1:], strict=True):
        plot_map(maps[name], (0, 1), ax)
    if has_planes:
        _draw_planes(rows[1], last, maps)
    if is_trajectory:
        _draw_trajectory(rows[-1], scores)
    return figure_of(rows[-1, 0])


def _draw_planes(row: Sequence[Axes], scores: xr.Dataset, maps: xr.Dataset) -> None:
    plot_frequencies(scores, row[0])
    row[0].set_title("mean of all heads", fontsize="medium")
    checks.select_variables(scores, ["swappable_attention"], "scores")
    checks.require_values(maps.positional)
    lean = (maps.positional - maps.symbolic) * scores.swappable_attention
    by_head = checks.only_axes(lean, "layer", "head").to_series()
    extremes = {"positional": by_head.idxmax(), "symbolic": by_head.idxmin()}
    for name, ax in zip(_SCORES, row[1:], strict=True):
        layer, head = extremes[name]
        plot_frequencies(scores.sel(layer=layer, head=head), ax)
        remove_legend(ax)
        ax.set_title(f"most {name}: layer {layer}, head {head}", fontsize="medium")


def _draw_trajectory(row: Sequence[Axes], scores: xr.Dataset) -> None:
    member = int(scores.member[0])
    by_head = [name for name in scores if set(scores[name].dims) == set(scores.positional.dims)]
    trajectory = scores[by_head]
    plot_head_paths(trajectory, member, row[0])
    without_phases = Timeline(member=member, settings={}, outcome="pending")
    for name, ax in zip(_SCORES, row[1:], strict=True):
        plot_head_scores(trajectory, without_phases, name, ax)
        ax.set_xlabel("step")
