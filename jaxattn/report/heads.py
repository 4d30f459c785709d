"""Every head of one model at one moment: a pretrained model, or one member and step of a run."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.timeline import Timeline
from jaxattn.report import checks
from jaxattn.report.dynamics import draw_controls, plot_head_paths, plot_head_scores
from jaxattn.report.maps import plot_map
from jaxattn.report.style import colour, figure_of, grid, legend, panels, prepare_axes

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
    given = checks.dataset(scores)
    scores = checks.with_axes(checks.select_variables(given, _SCORES, "scores"), "layer")
    ax = prepare_axes(ax, (4.2, 3.4))
    heads = scores.to_dataframe().reset_index()
    dots = ax.scatter(heads.positional, heads.symbolic, s=16, c=heads.layer, alpha=0.85, lw=0)
    bar = figure_of(ax).colorbar(dots, ax=ax, label="layer")
    bar.ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    draw_controls(ax, given, size=18)
    legend(ax, loc="lower left")
    limits = (-0.03, 1.04)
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
    names = [*_SCORES, "share"]
    given = checks.dataset(scores)
    scores = checks.select_variables(
        scores, [f"plane_{n}" for n in (*names, "angle")], "plane_scores"
    )
    ax = prepare_axes(ax)
    angles = checks.only_axes(scores.plane_angle, "plane")
    for index, name in enumerate(names):
        values = scores[f"plane_{name}"]
        values = values.mean([dim for dim in values.dims if dim != "plane"])
        label = "share of the logit" if name == "share" else name
        ax.plot(angles, values, "o-", markersize=3, color=colour(index), label=label)
        control = given.get(f"plane_{name}_shuffled")
        if control is not None:
            control = control.mean([dim for dim in control.dims if dim != "plane"])
            label = "shuffled" if name == "share" else ""
            ax.plot(angles, control, ":", color=colour(index), label=label)
    ax.set_xscale("log" if (angles > 0).all() else "linear")
    ax.set(ylim=(0, 1.04), xlabel="the plane's radians per token", ylabel="score")
    legend(ax)
    return figure_of(ax)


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
    last = scores = checks.with_axes(scores, "layer", "head")
    if is_trajectory:
        scores = checks.with_axes(scores, "member")
        if not scores.positional.size:
            checks.require_values(scores.positional)
        last = scores.isel(member=0, step=-1)
        member = int(scores.member[0])
    maps = checks.only_axes(last[list(_SCORES)], "layer", "head")
    shape = 1 + has_planes + is_trajectory, 3
    rows = iter(grid(panels(*shape)[1] if axes is None else axes, *shape)[0])

    first, *others = next(rows)
    plot_head_plane(last, first)
    if is_trajectory and scores.sizes["member"] > 1:
        first.set_title(f"member {member}, step {int(last.step)}", fontsize="medium")
    for name, ax in zip(_SCORES, others, strict=True):
        plot_map(maps[name], (0, 1), ax)
    if has_planes:
        first, *others = next(rows)
        plot_frequencies(last, first)
        first.set_title("mean of all heads", fontsize="medium")
        checks.select_variables(last, ["swappable_attention"], "scores")
        weight = last.swappable_attention
        checks.require_values(maps.positional)
        lead = checks.only_axes(
            (maps.positional - maps.symbolic) * weight, "layer", "head"
        ).to_series()
        for name, (layer, head), ax in zip(
            _SCORES, (lead.idxmax(), lead.idxmin()), others, strict=True
        ):
            plot_frequencies(last.sel(layer=layer, head=head), ax)
            ax.get_legend().remove()
            ax.set_title(f"most {name}: layer {layer}, head {head}", fontsize="medium")
    if is_trajectory:
        by_head = [name for name in scores if set(scores[name].dims) == set(scores.positional.dims)]
        trajectory = scores[by_head]
        (first, *others) = next(rows)
        plot_head_paths(trajectory, member, first)
        timeline = Timeline(member=member, settings={}, outcome="pending")
        for name, ax in zip(_SCORES, others, strict=True):
            plot_head_scores(trajectory, timeline, name, ax)
            ax.set_xlabel("step")
    return figure_of(first)
