"""What the figures ask of their arguments, so that a slip is named before Matplotlib meets it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import xarray as xr
from matplotlib.axes import Axes

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError, suggest

Results = TypeVar("Results", xr.Dataset, xr.DataArray)

_WANTED: dict[type, str] = {
    xr.Dataset: "an xarray Dataset, such as run.metrics or what run.replay returns",
    xr.DataArray: "an xarray DataArray, such as one variable of run.metrics",
    Timeline: "one member's timeline, such as run.phases()[0]",
    Axes: "one Matplotlib Axes, such as axes[0] after `figure, axes = panels(1, 2)`",
}
# Where one of these was selected, the figure is simply that of the one.
_MAY_BE_SELECTED = ("member", "layer", "head", "plane")
_MOST_LISTED = 8


def require(value: Any, kind: type, name: str, wanted: str | None = None) -> None:
    """Refuse the argument `name` unless it is of this kind."""
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {wanted or _WANTED[kind]}, not {type(value).__name__}.")


def listed_timelines(timelines: Any) -> list[Timeline]:
    """The timelines as a list. A lone one is refused, though it too can be iterated over."""
    is_several = isinstance(timelines, Iterable) and not isinstance(timelines, Timeline)
    listed: list[Any] = list(timelines) if is_several else [None]
    if not all(isinstance(one, Timeline) for one in listed):
        raise InputError("timelines must be a list of timelines, such as run.phases().")
    return listed


def variables(results: Any, names: Sequence[str], probe: str) -> xr.Dataset:
    """These variables of the results, which `probe` records."""
    require(results, xr.Dataset, "The results")
    for name in names:
        if name not in results:
            raise InputError(
                f"These results have no '{name}'. For the results of the {probe} probe, use "
                f"run.replay('{probe}')."
            )
    return results[list(names)]


def require_choice(given: Any, valid: Iterable[Hashable], what: str) -> None:
    """Refuse a name that is not among the valid ones, and offer the nearest."""
    require(given, str, f"The {what}", "a name")
    if given not in (names := list(map(str, valid))):
        raise InputError(f"These results have no {what} '{given}'. {suggest(given, names)}")


def require_label(results: xr.Dataset | xr.DataArray, axis: str, label: Any) -> None:
    """Refuse a label that `.sel` would not find along this axis."""
    label = label.item() if getattr(label, "shape", None) == () else label
    if not isinstance(label, int | float | str):
        raise InputError(f"The {axis} must be one number, not {type(label).__name__}.")
    if label not in (labels := results[axis].values.tolist()):
        shown = labels if len(labels) <= _MOST_LISTED else [*labels[:3], "...", labels[-1]]
        raise InputError(
            f"These results have no {axis} {label!r}. They have: {', '.join(map(str, shown))}."
        )


def with_axes(results: Results, *axes: str) -> Results:
    """The results, which must have these axes and may have more."""
    for axis in axes:
        if axis in _MAY_BE_SELECTED and axis in results.coords and not results[axis].ndim:
            results = results.expand_dims(axis)
        if axis not in results.dims:
            has = ", ".join(map(str, results.dims)) or "none"
            raise InputError(
                f"This figure needs results with the axis '{axis}', and their axes are: {has}. "
                "Give it results from which that axis has not been selected or averaged out."
            )
    return results


def only_axes(results: Results, *axes: str) -> Results:
    """The results over just these axes, in this order. Any other must have a single entry."""
    results = with_axes(results, *axes)
    others = [dim for dim in results.dims if dim not in axes]
    if several := [str(dim) for dim in others if results.sizes[dim] != 1]:
        choice = ", ".join(f"{dim}=0" for dim in several)
        raise InputError(
            f"This figure shows one {' and one '.join(several)}. Select first, as in "
            f".isel({choice})."
        )
    return results.squeeze(others).transpose(*axes)


def one_member(results: Any, member: Any) -> xr.Dataset:
    """One member's results, at the steps at which it has any."""
    require(results, xr.Dataset, "The results")
    results = with_axes(results, "member", "step")
    require_label(results, "member", member)
    return results.sel(member=member).dropna("step", how="all")


def require_values(values: xr.DataArray) -> None:
    """Refuse an array that leaves nothing to draw."""
    if not values.notnull().any():
        raise InputError(
            f"{values.name or 'The array'} is empty or all NaN here, as it is after a member "
            "diverges. Select another member or an earlier step."
        )


def require_numbers(values: Any, name: str) -> None:
    """Refuse anything but an xarray array of numbers."""
    require(values, xr.DataArray, name)
    if values.dtype.kind in "US":
        raise InputError(f"{name} must hold numbers, not text. Choose another variable.")
