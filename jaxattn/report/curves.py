"""Results against a setting, a stratum or a length: the median over members, and their range."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxattn.analysis.seeds import final_by_condition
from jaxattn.analysis.timeline import Timeline, short_key
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.style import colour, figure_of, legend, literal, prepared, step_axis

_MARKERS = "os^DvPX"  # One fewer than the colours, and curves that coincide still show.


def plot_curves(curves: Mapping[str, xr.DataArray], along: str, ax: Axes | None = None) -> Figure:
    """Each named array against `along`, which is one of its axes or a swept setting.

    The line is the median over the remaining axes, such as seeds, and the band is their range.
    The legend says if some of them have no value, as after a member diverges.
    """
    checks.require(curves, Mapping, "curves", "named arrays, as in {'loss': run.metrics.loss}")
    for label, curve in curves.items():
        checks.require_numbers(curve, f"The curve '{label}'")
        if not curve.ndim:
            raise InputError(
                f"The curve '{label}' is a single number. Keep the axis to draw along."
            )
        checks.require_choice(along, {*curve.dims, *curve.coords}, "axis or swept setting")
    ax = prepared(ax)
    for index, (label, curve) in enumerate(curves.items()):
        values = curve.to_dataframe(name="value").reset_index().groupby(along)["value"]
        median, shade = values.median(), colour(index)
        if missing := (values.size() - values.count()).to_numpy().max(initial=0):
            label = f"{label} (without up to {missing} of {values.size().max()})"
        marker = _MARKERS[index % len(_MARKERS)] if len(median) <= 20 else None
        ax.plot(
            median.index, median, marker=marker, markersize=3.5, label=literal(label), color=shade
        )
        ax.fill_between(median.index, values.min(), values.max(), alpha=0.15, lw=0, color=shade)
        ax.set_ylabel(literal(curve.name or "").replace("_", " "))
        if median.index.dtype.kind == "i" and ax.get_xscale() == "linear":
            ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set_xlabel(literal(short_key(along)).replace("_", " "))
    legend(ax)
    return figure_of(ax)


def plot_scales(
    metrics: xr.Dataset, timelines: Sequence[Timeline], ax: Axes | None = None
) -> Figure:
    """Each condition's last exact match by scale: the median over its seeds, and their range."""
    accuracy = checks.with_axes(_by_stratum(metrics, "scale"), "member", "step", "scale")
    timelines = checks.listed_timelines(timelines)
    for timeline in timelines:
        if timeline.last_step is not None:
            checks.require_label(accuracy, "member", timeline.member)
            checks.require_label(accuracy, "step", timeline.last_step)
    curves = {
        name: seeds.rename("exact match")
        for name, seeds in final_by_condition(accuracy, timelines).items()
    }
    ax = prepared(ax)
    ax.set_ylim(-0.02, 1.02)
    return plot_curves(curves, "scale", ax)


def plot_strata(
    metrics: xr.Dataset, timeline: Timeline, stratum: str, ax: Axes | None = None
) -> Figure:
    """One member's accuracy at each value of a stratum, under bars where each head is pure."""
    checks.require(timeline, Timeline, "timeline")
    own = checks.one_member(_by_stratum(metrics, stratum).to_dataset(), timeline.member)
    accuracy = checks.only_axes(own[f"accuracy_by_{stratum}"], "step", stratum)
    checks.require_values(accuracy)
    ax = prepared(ax)
    for index, value in enumerate(accuracy[stratum].values):
        label = literal(f"{stratum} {value}")
        ax.plot(accuracy.step, accuracy.sel({stratum: value}), color=colour(index), label=label)

    heads = sorted({(pure.layer, pure.head) for pure in timeline.pure_heads})
    heights = {head: 1.1 + 0.09 * row for row, head in enumerate(heads)}
    for kind, shade in (("positional", "black"), ("symbolic", "#BBBBBB")):
        bars = [
            (heights[p.layer, p.head], p.start, p.end)
            for p in timeline.pure_heads
            if p.kind == kind
        ]
        if bars:
            ax.hlines(*np.transpose(bars), color=shade, linewidth=5, label=f"pure {kind}")
    ticks = {0: "0", 0.5: "0.5", 1: "1"} | {
        y: f"L{head[0]}H{head[1]}" for head, y in heights.items()
    }
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.set(ylim=(0, max(ticks) + 0.07), ylabel="accuracy")
    step_axis(ax, int(accuracy.step[0]), int(accuracy.step[-1]))
    legend(ax, loc="lower left")
    return figure_of(ax)


def _by_stratum(metrics: xr.Dataset, stratum: str) -> xr.DataArray:
    checks.require(metrics, xr.Dataset, "metrics")
    parts = (str(name).partition("accuracy_by_") for name in metrics)
    checks.require_choice(stratum, [name for before, _, name in parts if not before], "stratum")
    return metrics[f"accuracy_by_{stratum}"]
