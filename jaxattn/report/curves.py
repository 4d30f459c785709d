"""Results against a setting, a stratum or a length: the median over members, and their range."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxattn.analysis.seeds import final_by_condition
from jaxattn.analysis.setting_names import short_key
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.bands import draw_interventions
from jaxattn.report.style import (
    as_words,
    colour,
    escape_math,
    figure_of,
    legend,
    prepare_axes,
    step_axis,
)

if TYPE_CHECKING:
    from jaxattn.probes import Labelled

_MOST_MARKED_POINTS = 20
_MARKERS = "os^DvPX"  # One fewer than the colours, and curves that coincide still show.


def plot_curves(
    curves: Mapping[str, "xr.DataArray | Labelled"], along: str, ax: Axes | None = None
) -> Figure:
    """Plot arrays against one of their axes or a swept setting, as a line for each.

    A line is the median over the array's other axes, such as seeds, and its band is their range.
    The legend says if some of them have no value, as after a member diverges.

    Args:
        curves: The arrays under the names for the legend, as in `{"loss": run.metrics.loss}`. Each
            is an xarray array, or one result of a probe that was called directly.
        along: The name of the axis or swept setting to put on the x axis, such as `step`, `layer`
            or `model.position.base`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require(curves, Mapping, "curves", "named arrays, as in {'loss': run.metrics.loss}")
    arrays = {
        label: checks.array_of_numbers(curve, f"The curve '{label}'")
        for label, curve in curves.items()
    }
    for label, curve in arrays.items():
        if not curve.ndim:
            raise InputError(
                f"The curve '{label}' is a single number. Keep the axis to draw along."
            )
        if isinstance(along, str) and along == "step" and along not in curve.coords:
            checks.require_steps(curve)
        checks.require_choice(along, {*curve.dims, *curve.coords}, "axis or swept setting")
    ax = prepare_axes(ax)
    for index, (label, curve) in enumerate(arrays.items()):
        _draw_median_and_range(ax, curve, along, label, index)
        ax.set_ylabel(as_words(curve.name or ""))
    ax.set_xlabel(as_words(short_key(along)))
    legend(ax)
    return figure_of(ax)


def _draw_median_and_range(
    ax: Axes, curve: xr.DataArray, along: str, label: str, index: int
) -> None:
    table = curve.to_dataframe(name="value").reset_index()
    groups = table.groupby(along)["value"]
    median = groups.median()
    missing = (groups.size() - groups.count()).to_numpy().max(initial=0)
    if missing:
        label = f"{label} (without up to {missing} of {groups.size().max()})"
    shade = colour(index)
    marker = _MARKERS[index % len(_MARKERS)] if len(median) <= _MOST_MARKED_POINTS else None
    ax.plot(
        median.index, median, marker=marker, markersize=3.5, label=escape_math(label), color=shade
    )
    ax.fill_between(median.index, groups.min(), groups.max(), alpha=0.15, lw=0, color=shade)
    if median.index.dtype.kind == "i" and ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def plot_scales(
    metrics: xr.Dataset | checks.ProbeResults,
    timelines: Sequence[Timeline] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the accuracy on a task of digits against the scale, to show length generalisation.

    For a run, each combination of swept settings has a line for the median of its seeds at their
    last step, and a band for their range. A member that diverged counts as 0.

    Args:
        metrics: Results with `accuracy_by_scale`: those of a run, such as `run.metrics`, or of the
            `Accuracy` probe called on one model.
        timelines: For a run, the timelines of the members to show, from `run.phases()`. Leave it
            out for one model.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    accuracy = _by_stratum(checks.dataset(metrics), "scale").rename("exact match")
    is_one_model = timelines is None and accuracy.dims == ("scale",)
    curves = {"": accuracy} if is_one_model else _final_accuracies(accuracy, timelines)
    ax = prepare_axes(ax)
    ax.set_ylim(-0.02, 1.02)
    return plot_curves(curves, "scale", ax)


def _final_accuracies(
    accuracy: xr.DataArray, timelines: Sequence[Timeline] | None
) -> dict[str, xr.DataArray]:
    """Select each condition's members at their last steps, which the results must have."""
    checks.require_steps(accuracy)
    accuracy = checks.with_axes(accuracy, "member", "step", "scale")
    timelines = checks.timeline_list(timelines)
    for timeline in timelines:
        if timeline.last_step is not None:
            checks.require_label(accuracy, "member", timeline.member)
            checks.require_label(accuracy, "step", timeline.last_step)
    return final_by_condition(accuracy, timelines)


def plot_strata(
    metrics: xr.Dataset, timeline: Timeline, stratum: str, ax: Axes | None = None
) -> Figure:
    """Plot one member's accuracy through training, with a line for each value of a stratum.

    Bars above the lines show the steps during which each head is purely positional or purely
    symbolic. For a single model, give its `accuracy_by_<stratum>` to `plot_curves`.

    Args:
        metrics: Results of the `accuracy` probe through training, such as `run.metrics`.
        timeline: The timeline of the member to show, such as `run.phases()[0]`.
        stratum: The name of one of the task's strata, such as `depth` or `hops`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(metrics)
    checks.require(timeline, Timeline, "timeline")
    results = _by_stratum(metrics, stratum).to_dataset()
    results = checks.one_member(results, timeline.member)
    accuracy = checks.only_axes(results[f"accuracy_by_{stratum}"], "step", stratum)
    checks.require_values(accuracy)
    ax = prepare_axes(ax)
    for index, level in enumerate(accuracy[stratum].values):
        label = escape_math(f"{stratum} {level}")
        ax.plot(accuracy.step, accuracy.sel({stratum: level}), color=colour(index), label=label)
    ticks = {0: "0", 0.5: "0.5", 1: "1"} | _draw_pure_heads(ax, timeline)
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.set(ylim=(0, max(ticks) + 0.07), ylabel="accuracy")
    draw_interventions(ax, timeline)
    step_axis(ax, int(accuracy.step[0]), int(accuracy.step[-1]))
    legend(ax, loc="lower left")
    return figure_of(ax)


def _draw_pure_heads(ax: Axes, timeline: Timeline) -> dict[float, str]:
    """Draw a row of bars for each head that is ever pure. Return the heads' names by height."""
    heads = sorted({(span.layer, span.head) for span in timeline.pure_heads})
    heights = {head: 1.1 + 0.09 * row for row, head in enumerate(heads)}
    for kind, shade in (("positional", "black"), ("symbolic", "#BBBBBB")):
        spans = [span for span in timeline.pure_heads if span.kind == kind]
        if spans:
            ax.hlines(
                y=[heights[span.layer, span.head] for span in spans],
                xmin=[span.start for span in spans],
                xmax=[span.end for span in spans],
                color=shade,
                linewidth=5,
                label=f"pure {kind}",
            )
    return {height: f"L{layer}H{head}" for (layer, head), height in heights.items()}


def _by_stratum(metrics: xr.Dataset, stratum: str) -> xr.DataArray:
    checks.require(metrics, xr.Dataset, "metrics")
    prefix = "accuracy_by_"
    strata = [name.removeprefix(prefix) for name in map(str, metrics) if name.startswith(prefix)]
    checks.require_choice(stratum, strata, "stratum")
    return metrics[prefix + stratum]
