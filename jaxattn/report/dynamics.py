"""One member through training."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from jaxattn.analysis.heads import clear_heads
from jaxattn.analysis.timeline import Timeline
from jaxattn.report import checks
from jaxattn.report.bands import draw_phases
from jaxattn.report.colours import CONTROL_COLOUR
from jaxattn.report.results import accuracies_by_set, baselines_of, further_accuracies, lines_of
from jaxattn.report.style import (
    as_words,
    colour,
    escape_math,
    figure_of,
    legend,
    prepare_axes,
    score_limits,
    step_axis,
)
from jaxattn.settings.phases import CLEARANCE

_MAX_NAMED_HEADS = 8
_MAX_NAMED_LEVELS = 5
_SCORES = ("positional", "symbolic")
_FURTHER_COLOURS = (colour(6), colour(2), colour(2), colour(7), colour(4))
_SET_MARKERS = "os^Dv"
_HEAD_DASHES = ("-", "--", ":", "-.")


def plot_behaviour(metrics: xr.Dataset, timeline: Timeline, ax: Axes | None = None) -> Figure:
    """Plot one member's accuracy and use of shortcuts through training, over bands for its phases.

    If the task has heuristics, one line shows the accuracy where none of them works, and a dashed
    line for each shows how often the model gives that heuristic's wrong answer. Thin lines split
    the first by the levels of difficulty whose worst decides the phases. Dotted lines are on a
    finite task's training examples, and lines with marks on any further evaluation sets.

    Args:
        metrics: Results of the `accuracy` probe through training, such as `run.metrics`.
        timeline: The timeline of the member to show, such as `run.phases()[0]`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(metrics)
    checks.require(timeline, Timeline, "timeline")
    results = checks.one_member(metrics, timeline.member)
    has_heuristics = "heuristic_agreement" in results
    names = ["accuracy"]
    dims = ["step"]
    if has_heuristics:
        names += ["hard_accuracy", "heuristic_agreement"]
        dims.append("heuristic")
    curves = checks.select_variables(results, names, "accuracy")
    ax = prepare_axes(ax)
    curves = checks.only_axes(curves, *dims)

    draw_phases(ax, timeline)
    ax.plot(curves.step, curves.accuracy, color="black", label="accuracy")
    _draw_further_accuracies(ax, results)
    for index, (label, line) in enumerate(accuracies_by_set(results, timeline).items()):
        style = f"-{_SET_MARKERS[index % len(_SET_MARKERS)]}"
        shade = colour(3 + index)
        ax.plot(line.step, line, style, color=shade, markevery=0.12, ms=4, label=escape_math(label))
    stratum = timeline.rules.by
    if stratum and f"hard_accuracy_by_{stratum}" in results:
        by_level = checks.only_axes(results[f"hard_accuracy_by_{stratum}"], "step", stratum)
        _draw_levels(ax, by_level, f"hard, {stratum}" if has_heuristics else stratum)
    if has_heuristics:
        _draw_heuristics(ax, curves)
    ax.set(ylim=(0, 1.02), ylabel="share of examples")
    legend(ax)
    return figure_of(ax)


def plot_strategies(metrics: xr.Dataset, timeline: Timeline, ax: Axes | None = None) -> Figure:
    """Plot the mixture of strategies that one member is through training, as a stacked area.

    The black line is the divergence that the mixture leaves unexplained, in nats. Where it is high,
    the weights mean nothing. White lines mark where a phase begins.

    Args:
        metrics: Results of the `strategies` probe through training, such as `run.metrics`.
        timeline: The timeline of the member to show, such as `run.phases()[0]`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(metrics)
    checks.require(timeline, Timeline, "timeline")
    results = checks.one_member(metrics, timeline.member)
    names = ["strategy_weight", "strategy_residual"]
    results = checks.select_variables(results, names, "strategies")
    results = checks.only_axes(results, "step", "strategy").dropna("step", how="all")
    weights = results.strategy_weight.dropna("strategy", how="all").transpose("strategy", "step")
    ax = prepare_axes(ax)
    labels = [escape_math(name) for name in weights.strategy.values]
    if labels:
        shades = [colour(index - 1) for index in range(len(labels))]
        ax.stackplot(results.step, weights, labels=labels, colors=shades, alpha=0.75, lw=0)
    ax.plot(results.step, results.strategy_residual, color="black", lw=1.1, label="KL left")
    for phase in timeline.phases[1:]:
        ax.axvline(phase.start, color="white", lw=0.8)
    step_axis(ax, timeline.first_step, timeline.last_step or 0)
    ax.set(ylim=(0, 1), ylabel="weight")
    legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return figure_of(ax)


def plot_result(
    metrics: xr.Dataset, timeline: Timeline, name: str = "loss", ax: Axes | None = None
) -> Figure:
    """Plot any recorded result of one member through training, over bands for its phases.

    A result with axes has a line for each entry, or if those are over eight, for their highest,
    mean and lowest. Dashed lines are baselines, such as a bigram model's loss or even attention.

    Args:
        metrics: Results through training, such as `run.metrics`.
        timeline: The timeline of the member to show, such as `run.phases()[0]`.
        name: The result, such as `loss`, `induction` or `sharpness`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(metrics)
    checks.require(timeline, Timeline, "timeline")
    results = checks.one_member(metrics, timeline.member)
    checks.require_choice(name, results, "result")
    ax = prepare_axes(ax)
    draw_phases(ax, timeline, in_legend=False)
    lines = lines_of(results, name)
    baselines = baselines_of(results, name)
    needs_legend = len(lines) + len(baselines) > 1
    for index, (label, line) in enumerate((lines | baselines).items()):
        ax.plot(
            results.step,
            line,
            "--" if label in baselines else "-",
            color=colour(index),
            linewidth=1.1,
            label=escape_math(label) if needs_legend else None,
        )
    ax.set_ylabel(as_words(name))
    legend(ax)
    return figure_of(ax)


def plot_head_scores(
    metrics: xr.Dataset, timeline: Timeline, score: str = "positional", ax: Axes | None = None
) -> Figure:
    """Plot one score of each of a member's heads through training, over bands for its phases.

    Colours tell layers apart, and dashes tell heads apart. A dot marks where a head turns pure:
    high in this score and low in the other of `positional` and `symbolic`. It is hollow unless
    the head stands clear of its shuffled control. A grey band holds all the heads' controls.

    Args:
        metrics: Results through training, such as `run.metrics`.
        timeline: The timeline of the member to show, such as `run.phases()[0]`.
        score: The name of a result by layer and head that lies between 0 and 1, such as
            `positional`, `symbolic` or `previous_token`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(metrics)
    checks.require(timeline, Timeline, "timeline")
    curves = checks.one_member(metrics, timeline.member)
    if isinstance(score, str) and score in _SCORES:
        checks.select_variables(curves, [score], "scores")
    checks.require_choice(score, curves, "score")
    ax = prepare_axes(ax)
    scores = checks.only_axes(curves[score], "step", "layer", "head")
    draw_phases(ax, timeline, in_legend=False)
    for layer, head, style in _head_styles(scores):
        values = scores.sel(layer=layer, head=head)
        ax.plot(curves.step, values, linewidth=1.1, **style)
        for pure in timeline.pure_heads:
            if (pure.layer, pure.head, pure.kind) == (layer, head, score) and values.size:
                height = np.interp(pure.start, curves.step, values)
                fill = "white" if pure.is_clear is False else style["color"]
                ax.plot(pure.start, height, "o", color=fill, mec="black", zorder=3)
    control = curves.get(f"{score}_shuffled")
    if control is not None:
        low = control.min(["layer", "head"])
        high = control.max(["layer", "head"])
        if control.sizes["layer"] * control.sizes["head"] == 1:  # One head's band has no width.
            ax.plot(curves.step, low, color=CONTROL_COLOUR, linewidth=2.5, alpha=0.6, zorder=1)
        ax.fill_between(
            curves.step, low, high, color=CONTROL_COLOUR, alpha=0.35, lw=0, label="shuffled"
        )
    ax.set(ylim=score_limits(ax), ylabel=f"{escape_math(score)} score")
    legend(ax)
    return figure_of(ax)


def plot_head_paths(metrics: xr.Dataset, member: int, ax: Axes | None = None) -> Figure:
    """Plot how each of a member's heads moves between positional and symbolic in training.

    Each path runs from a ring at the first step to a dot at the last. Grey crosses are the last
    step's shuffled controls, and a head that stands clear of its control has a black edge. For a
    single model, use `plot_head_plane`.

    Args:
        metrics: Results of the `scores` probe through training, such as `run.metrics`.
        member: The number of the member to show.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    results = checks.one_member(metrics, member)
    curves = checks.select_variables(results, _SCORES, "scores")
    ax = prepare_axes(ax, (3.6, 3.4))
    curves = checks.only_axes(curves, "step", "layer", "head")
    for layer, head, style in _head_styles(curves.positional):
        path = curves.sel(layer=layer, head=head).dropna("step")
        x = path.positional.values
        y = path.symbolic.values
        ax.plot(x, y, linewidth=0.9, alpha=0.8, **style)
        ax.plot(x[:1], y[:1], "o", color=style["color"], mfc="white", markersize=4)
        ax.plot(x[-1:], y[-1:], "o", color=style["color"], mec="white", markersize=7, zorder=3)
    scored_steps = curves.dropna("step", how="all").step.values
    if scored_steps.size:
        draw_controls(ax, results.sel(step=scored_steps), size=55)
    limits = score_limits(ax)
    ax.set(xlim=limits, ylim=limits, xlabel="positional score", ylabel="symbolic score")
    legend(ax)
    return figure_of(ax)


def draw_controls(ax: Axes, scores: xr.Dataset, size: float) -> None:
    """In the plane of the two scores, mark any shuffled controls, and the heads clear of them.

    Of several steps, the last is shown.
    """
    is_clear = _are_clear(scores) if "clearance" in scores else None
    scores = scores.isel(step=-1, missing_dims="ignore")
    if "positional_shuffled" in scores:
        x = scores.positional_shuffled.values.ravel()
        y = scores.symbolic_shuffled.values.ravel()
        ax.scatter(x, y, s=14, marker="x", lw=0.8, color=CONTROL_COLOUR, label="shuffled", zorder=0)
    if is_clear is not None:
        marked = is_clear.transpose(*scores.positional.dims).values
        x = scores.positional.values[marked]
        y = scores.symbolic.values[marked]
        ax.scatter(x, y, s=size, fc="none", ec="black", lw=0.9, label="stands clear", zorder=4)


def _are_clear(scores: xr.Dataset) -> xr.DataArray:
    if "step" not in scores.dims:
        return abs(scores.clearance) >= CLEARANCE
    end = int(scores.step[-1]) + 1
    is_clear = xr.zeros_like(scores.clearance.isel(step=-1), bool)
    for span in clear_heads(scores, end):
        is_clear.loc[{"layer": span.layer, "head": span.head}] |= span.end == end
    return is_clear


def _draw_further_accuracies(ax: Axes, results: xr.Dataset) -> None:
    for index, (label, line) in enumerate(further_accuracies(results).items()):
        if label == "by token":
            dashes = "-"
        elif label.endswith("model"):
            dashes = "-."
        else:
            dashes = ":"
        # Black is for training's dotted line, and would make another look like the accuracy.
        place = index if "train_accuracy" in results else index + 1
        shade = _FURTHER_COLOURS[place % len(_FURTHER_COLOURS)]
        ax.plot(line.step, line, dashes, color=shade, label=label)


def _draw_heuristics(ax: Axes, curves: xr.Dataset) -> None:
    ax.plot(curves.step, curves.hard_accuracy, color=colour(0), label="where no shortcut works")
    for index, name in enumerate(curves.heuristic.values):
        agreement = curves.heuristic_agreement[:, index]
        if agreement.notnull().any():
            label = f"follows {escape_math(name)}"
            ax.plot(curves.step, agreement, "--", color=colour(1 + index), label=label)


def _draw_levels(ax: Axes, accuracy: xr.DataArray, name: str) -> None:
    """Darker lines are harder levels. Of many levels, only the first and last are named."""
    levels = accuracy[accuracy.dims[1]].values
    shades = colormaps["Purples"](np.linspace(0.45, 1, len(levels)))
    for index, (level, shade) in enumerate(zip(levels, shades, strict=True)):
        is_named = len(levels) <= _MAX_NAMED_LEVELS or level in (levels[0], levels[-1])
        label = escape_math(f"{name} {level}") if is_named else None
        ax.plot(accuracy.step, accuracy[:, index], color=shade, linewidth=0.8, label=label)


def _head_styles(scores: xr.DataArray) -> Iterator[tuple[int, int, dict]]:
    """Yield each head with its line style: a colour for its layer, and dashes for the head."""
    name_each = scores.sizes["layer"] * scores.sizes["head"] <= _MAX_NAMED_HEADS
    layers = scores.layer.values
    shades = [colour(layer) for layer in layers]
    if len(set(shades)) < len(layers):  # Too many for a colour each.
        shades = list(map(to_hex, colormaps["viridis"](np.linspace(0, 0.9, len(layers)))))
    for layer, shade in zip(layers, shades, strict=True):
        for place, head in enumerate(scores["head"].values):
            label = ""
            if name_each:
                label = f"layer {layer}, head {head}"
            elif place == 0:
                label = f"layer {layer}"
            dashes = _HEAD_DASHES[head % len(_HEAD_DASHES)]
            yield layer, head, {"color": shade, "linestyle": dashes, "label": label}
