"""Which kinds of example moved a target, and the check of that."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.errors import InputError
from jaxattn.report.checks import require
from jaxattn.report.colours import CONTROL_COLOUR
from jaxattn.report.style import as_words, colour, figure_of, grid, panels, prepare_axes

_MOST_BARS = 16


def plot_influence(results: xr.Dataset, axes: Any = None) -> Figure:
    """Plot the influence of each kind of example, beside the check by retraining.

    The first panel has the sums by stratum and by shortcut. Of more than 16, it keeps the largest.
    The second has each retraining's real change of the target against the predicted one.

    Args:
        results: What `run.attribute` returns.
        axes: Two axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    require(results, xr.Dataset, "The results", "what run.attribute returns")
    if "retrained_change" not in results:
        raise InputError("The results must be all that run.attribute returns.")
    if axes is None:
        _, axes = panels(1, 2)
    ((left, right),), _ = grid(axes, 1, 2)
    _draw_sums(prepare_axes(left), results)

    prepare_axes(right).plot(results.predicted_change, results.retrained_change, "o", ms=4)
    right.axline((0, 0), slope=1, color=CONTROL_COLOUR, ls="--", lw=0.8)
    right.set(xlabel="predicted change", ylabel="change in a real retraining")
    right.locator_params(nbins=5)
    right.set_title(
        f"rank correlation {results.retraining_correlation.item():.2f} "
        f"(gradient products {results.gradient_product_correlation.item():.2f})",
        fontsize="small",
    )
    return figure_of(left)


def _draw_sums(ax: Axes, results: xr.Dataset) -> None:
    kinds = [dim for dim in results.dims if f"influence_by_{dim}" in results]
    bars = []
    for index, dim in enumerate(kinds):
        for level, value in results[f"influence_by_{dim}"].to_series().dropna().items():
            bars.append((as_words(f"{dim} {level}"), value, colour(index)))
    if not bars:
        remark = "no ranking: the check failed" if "withheld" in results.attrs else "no strata"
        ax.text(0.5, 0.5, remark, ha="center", transform=ax.transAxes)
        ax.set_axis_off()
        return
    largest = sorted(bars, key=lambda bar: -abs(bar[1]))[:_MOST_BARS]
    labels, values, colours = zip(*(bar for bar in bars if bar in largest), strict=True)
    ax.barh(range(len(labels)), values, color=colours, tick_label=labels)
    ax.axvline(0, color="black", lw=0.8)
    ax.invert_yaxis()
    ax.tick_params("y", labelsize="small")
    ax.set_xlabel(f"influence on {as_words(results.attrs.get('target', 'the target'))}")
    ax.set_title(f"steps {results.start:,} to {results.stop:,}", fontsize="small")
