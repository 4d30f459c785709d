"""Arms beside their control, and how much is decided at each step."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.errors import InputError
from jaxattn.report.checks import only_axes, require, require_label
from jaxattn.report.colours import CONTROL_COLOUR
from jaxattn.report.style import (
    as_words,
    colour,
    escape_math,
    figure_of,
    grid,
    legend,
    panels,
    prepare_axes,
)

_SPREAD = 0.16  # Of the pairs' dots along the x axis, so that equal ones do not hide each other.
_MOST_LEVEL_LETTERS = 40


def plot_experiment(comparison: xr.Dataset, axes: Any = None) -> Figure:
    """Plot all of a comparison: its arms at each fork step, and then what is decided when.

    Args:
        comparison: What `run.compare()` returns.
        axes: Two axes for each of those rows. By default a new figure is made.

    Returns:
        The figure.
    """
    _difference_in(comparison)
    has_steps = "fork_step" in comparison.dims
    is_dated = has_steps and "decided_share" in comparison
    parts = [comparison]
    if is_dated and comparison.sizes["arm"] == 1:
        parts = []
    elif has_steps:
        parts = [comparison.sel(fork_step=step) for step in comparison.fork_step]
    if axes is None:
        _, axes = panels(len(parts) + is_dated, 2)
    cells, _ = grid(axes, len(parts) + is_dated, 2)
    rows = list(cells)
    if is_dated:
        plot_decided(comparison, axes=rows.pop())
    for part, row in zip(parts, rows, strict=True):
        plot_comparison(part, row)
        if has_steps:
            row[0].set_title(f"forked at {escape_math(part.fork_step.item())}")
    return figure_of(cells[0, 0])


def plot_comparison(comparison: xr.Dataset, axes: Any = None) -> Figure:
    """Plot each arm beside its control, pair by pair.

    The first panel has a dot for each seed or repeat, joined across the arms. The second has each
    one's difference from its own control, and their mean with its interval. A triangle marks a
    member that never turned, and an arrowhead an interval that is open on that side.

    Args:
        comparison: What `run.compare()` returns, at one fork step.
        axes: Two axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    difference = _difference_in(comparison)
    names = ["value_by_pair", f"{difference}_by_pair", "censored_by_pair"]
    table = only_axes(comparison[[*names, difference, "low", "high"]], "arm", "pair")
    if axes is None:
        _, axes = panels(1, 2)
    ((left, right),), _ = grid(axes, 1, 2)
    places = np.arange(table.sizes["arm"])
    shifts = _SPREAD * (np.linspace(-1, 1, table.sizes["pair"] + 2)[1:-1])
    left.plot(places[:, None] + shifts[None], table.value_by_pair, color="0.75", lw=0.8)

    right.axhline(0, color=CONTROL_COLOUR, ls="--", lw=0.8)
    for place in range(len(places)):
        arm = table.isel(arm=place)
        shade = colour(place - 1) if place else CONTROL_COLOUR
        draw_pairs(left, place + shifts, arm.value_by_pair, arm.censored_by_pair, shade)
        if place:
            draw_pairs(right, place + shifts - 0.1, arm[names[1]], arm.censored_by_pair, shade)
    estimates = table.isel(arm=slice(1, None))
    draw_intervals(right, places[1:] + 0.2, estimates[difference], estimates, "black")

    level = f"{comparison.attrs.get('confidence', 0.95):.0%}"
    result = as_words(comparison.attrs.get("result", "result"))
    change = "delay in steps" if difference == "delay" else "difference"
    _name_arms(left, places, table.arm.values, result)
    _name_arms(right, places[1:], table.arm.values[1:], f"{change}\n(mean, {level} interval)")
    return figure_of(left)


def _difference_in(comparison: Any) -> str:
    require(comparison, xr.Dataset, "The comparison", "what run.compare() returns")
    if "value_by_pair" not in comparison:
        raise InputError("The comparison must be all that run.compare() returns.")
    return "delay" if "delay" in comparison else "difference"


def _name_arms(ax: Axes, places: np.ndarray, arms: np.ndarray, title: str) -> None:
    prepare_axes(ax)
    is_crowded = len(arms) * max(map(len, arms), default=0) > _MOST_LEVEL_LETTERS
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if is_crowded else {}
    ax.set_xticks(places, [escape_math(arm) for arm in arms], **slant)
    ax.set_ylabel(title)
    if len(places):
        ax.set_xlim(places[0] - 0.5, places[-1] + 0.5)


def draw_pairs(
    ax: Axes, places: np.ndarray, values: xr.DataArray, is_censored: xr.DataArray, shade: str
) -> None:
    is_open = is_censored.values
    ax.plot(places[~is_open], values.values[~is_open], "o", color=shade, ms=4, alpha=0.8)
    ax.plot(places[is_open], values.values[is_open], "^", color=shade, mfc="white", ms=6)


def draw_intervals(
    ax: Axes, places: np.ndarray, means: xr.DataArray, bounds: xr.Dataset, shade: str
) -> None:
    """An open end runs to the edge of what is drawn so far."""
    ax.plot(places, means, "s", color=shade, ms=5)
    ends = np.concatenate([bounds.low.values, bounds.high.values, ax.get_ylim()])
    bottom = ends[np.isfinite(ends)].min()
    top = ends[np.isfinite(ends)].max()
    ax.vlines(places, bounds.low.clip(min=bottom), bounds.high.clip(max=top), color=shade, lw=1.4)
    for end, edge, marker in ((bounds.low, bottom, "v"), (bounds.high, top, "^")):
        open_places = places[np.isinf(end.values)]
        ax.plot(open_places, np.full(len(open_places), edge), marker, color=shade, ms=4)


def plot_decided(comparison: xr.Dataset, arm: str | None = None, axes: Any = None) -> Figure:
    """Plot how much is decided, against the step of the fork.

    The first panel has the decided share with its interval. It is 0 for identical parents. The
    second has, for each parent, the share of its repeats that end systematic, with its interval.

    Args:
        comparison: What `run.compare()` returns for a fork with repeats at several steps.
        arm: The arm to show. By default the control.
        axes: Two axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    _difference_in(comparison)
    if "decided_share" not in comparison or "fork_step" not in comparison.dims:
        raise InputError(
            "This figure needs repeats at several steps, as from "
            "run.fork([0, 100, 200], repeats=3, out=...).compare()."
        )
    arm = str(comparison.arm.values[0]) if arm is None else arm
    require_label(comparison, "arm", arm)
    table = comparison.sel(arm=arm)
    if axes is None:
        _, axes = panels(1, 2)
    ((left, right),), _ = grid(axes, 1, 2)
    places = np.arange(table.sizes["fork_step"])
    left.plot(places, table.decided_share, "o-", color=colour(0))
    left.vlines(places, table.decided_low, table.decided_high, color=colour(0))

    outcomes = table[["outcome_share", "outcome_low", "outcome_high"]]
    if "systematic" not in outcomes.outcome:
        outcomes = outcomes.reindex(outcome=["systematic"], fill_value=0)
    shifts = 2 * _SPREAD * np.linspace(-1, 1, table.sizes["parent"] + 2)[1:-1]
    for index, shift in enumerate(shifts):
        own = outcomes.sel(outcome="systematic").isel(parent=index)
        label = f"parent {own.parent.item()}"
        right.plot(places + shift, own.outcome_share, "o-", color=colour(index), label=label)
        right.vlines(places + shift, own.outcome_low, own.outcome_high, color=colour(index), lw=0.6)
    if len(shifts) <= 8:
        legend(right, loc="center left", bbox_to_anchor=(1, 0.5))

    for ax, title in ((left, "decided share"), (right, "share of repeats that end systematic")):
        prepare_axes(ax)
        ax.set_xticks(places, [escape_math(step) for step in table.fork_step.values])
        ax.set(xlabel="forked at", ylabel=title, ylim=(-0.03, 1.03))
    return figure_of(left)
