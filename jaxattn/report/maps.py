"""Results in two dimensions: maps of colours, and labelled points in a subspace."""

import math
from collections.abc import Container, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.setting_names import describe_value
from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.style import as_words, colour, escape_math, figure_of, prepare_axes

if TYPE_CHECKING:
    from jaxattn.probes import Labelled

_MAX_TICKS = 16
_MAX_UPRIGHT_CHARACTERS = 36  # Tick labels that have more between them are slanted.


def plot_map(
    values: "xr.DataArray | Labelled | checks.ProbeResults",
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot an array with two axes, such as layer and head, as a grid of colours. NaN is grey.

    Args:
        values: An xarray array, or one result of a probe that was called directly. If the probe
            has only one result and its baselines, all that it returns will do. The first axis gives
            the rows, and the second the columns.
        limits: The values at the two ends of the colour scale. By default the scale starts at 0, or
            lies evenly about 0 if any value is negative.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.

    Example:
        >>> import numpy as np
        >>> from jaxattn import Labelled
        >>> from jaxattn.report import plot_map
        >>> effect = Labelled(np.array([[0.1, 0.9], [-0.3, 0.0]]), ["layer", "head"])
        >>> ax = plot_map(effect).axes[0]
        >>> ax.get_ylabel(), ax.get_xlabel()
        ('layer', 'head')
    """
    values = _without_baselines(checks.as_xarray(values))
    values = checks.array_of_numbers(values, "values")
    if values.ndim != 2:
        raise InputError(
            f"plot_map needs two axes, not {values.dims}. Select with .sel first, which a probe's "
            "result has after .to_xarray()."
        )
    if not values.size:
        checks.require_values(values)
    ax = prepare_axes(ax)
    cells = values.values.astype(float)
    low, high = _default_limits(cells) if limits is None else _parse_limits(limits)
    palette = "RdBu_r" if low < 0 else "viridis"
    ax.set_facecolor("#DDDDDD")
    image = ax.imshow(cells, palette, aspect="auto", interpolation="none", vmin=low, vmax=high)
    figure_of(ax).colorbar(image, ax=ax, label=as_words(values.name or ""))
    _label_axes(ax, values)
    return figure_of(ax)


def _label_axes(ax: Axes, values: xr.DataArray) -> None:
    for axis, dim in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
        labels = [as_words(describe_value(label)) for label in values[dim].values.tolist()]
        stride = math.ceil(len(labels) / _MAX_TICKS)
        axis.set_ticks(range(0, len(labels), stride), labels[::stride])
        axis.set_label_text(as_words(dim))
    characters = sum(len(label.get_text()) + 1 for label in ax.get_xticklabels())
    if characters > _MAX_UPRIGHT_CHARACTERS:
        for label in ax.get_xticklabels():
            label.set(rotation=50, horizontalalignment="right", rotation_mode="anchor")


def _without_baselines(results: Any) -> Any:
    """Leave out a lone result's baselines, whose names begin with its own."""
    if isinstance(results, xr.Dataset):
        for name, values in results.items():
            if all(str(other).startswith(str(name)) for other in results):
                return values
    return results


def _default_limits(cells: np.ndarray) -> tuple[float, float]:
    largest = np.abs(cells).max(initial=0, where=np.isfinite(cells)) or 1
    if (cells < 0).any():
        return -largest, largest
    return 0, largest


def _parse_limits(limits: Any) -> tuple[float, float | None]:
    try:
        low, high = limits
        low = float(low)
        high = None if high is None else float(high)
    except (TypeError, ValueError):
        raise InputError(f"limits must be two numbers, as in (0, 1), not {limits!r:.80}.") from None
    if high is not None and low > high:
        raise InputError(f"limits must have the lower one first, as in ({high:g}, {low:g}).")
    return low, high


def plot_subspace(
    found: xr.Dataset | checks.ProbeResults, names: Sequence[str], ax: Axes | None = None
) -> Figure:
    """Plot examples along the first two directions of a subspace, coloured by their labels.

    Args:
        found: Results of the `Subspace` probe for one layer of one model. They may come from a
            direct call with a `site` such as `layer_1.output`, or be selected from a replay.
        names: The text of each label, such as the task's `outputs` or `vocabulary`. It is written
            at the median of that label's examples.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    found = checks.select_variables(found, ["subspace_point", "subspace_label"], "subspace")
    found = checks.only_axes(found, "example", "direction")
    if found.sizes["direction"] < 2:
        raise InputError("plot_subspace needs two directions. Give the probe a rank of 2 or more.")
    checks.require_values(found.subspace_point)
    _require_names(names, np.unique(found.subspace_label))
    ax = prepare_axes(ax)
    for index, (label, group) in enumerate(found.groupby("subspace_label")):
        if label >= 0:
            points = group.subspace_point.transpose("example", "direction").values[:, :2]
            ax.scatter(points[:, 0], points[:, 1], s=6, color=colour(index), alpha=0.45, lw=0)
            x, y = np.median(points, axis=0)
            ax.text(x, y, escape_math(names[int(label)]), ha="center", va="center", weight="bold")
    ax.set(xlabel="direction 0", ylabel="direction 1")
    return figure_of(ax)


def _require_names(names: Any, labels: np.ndarray) -> None:
    """Refuse names that leave out a label. A negative label marks an example that has none."""
    named: Container[int] = ()
    if isinstance(names, Mapping):
        named = names
    elif isinstance(names, Sized):
        named = range(len(names))
    for label in labels:
        if label >= 0 and int(label) not in named:
            raise InputError(
                f"names has no text for label {int(label)}. Give a list with one for each "
                "label, such as run.member_task(0).vocabulary."
            )
