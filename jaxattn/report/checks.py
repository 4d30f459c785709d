"""What the figures ask of their arguments, so that a slip is named before Matplotlib meets it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import xarray as xr
from matplotlib.axes import Axes

from jaxattn.analysis.datasets import as_xarray
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError, suggest

if TYPE_CHECKING:
    from jaxattn.probes import Labelled  # It loads JAX, which no figure needs.

Results = TypeVar("Results", xr.Dataset, xr.DataArray)
ProbeResults = Mapping[str, "Labelled"]


_EXPECTED: dict[type, str] = {
    xr.Dataset: "an xarray Dataset, such as run.metrics or what run.replay returns",
    xr.DataArray: "an xarray DataArray, such as one variable of run.metrics, or a probe's result",
    Timeline: "one member's timeline, such as run.phases()[0]",
    Axes: "one Matplotlib Axes, such as axes[0] after `figure, axes = panels(1, 2)`",
}
# Where one of these was selected, the figure is simply that of the one.
_MAY_BE_SELECTED = ("member", "layer", "head", "plane")
_MAX_LISTED_LABELS = 8


def require(value: Any, kind: type, name: str, expected: str | None = None) -> None:
    """Refuse the argument `name` unless it is of this kind."""
    if not isinstance(value, kind):
        raise InputError(
            f"{name} must be {expected or _EXPECTED[kind]}, not {type(value).__name__}."
        )


def timeline_list(timelines: Any) -> list[Timeline]:
    """Return the timelines as a list. A lone one is refused, though it can be iterated over too."""
    if isinstance(timelines, Iterable) and not isinstance(timelines, Timeline):
        items = list(timelines)
        if all(isinstance(item, Timeline) for item in items):
            return items
    raise InputError("timelines must be a list of timelines, such as run.phases().")


def dataset(results: Any) -> xr.Dataset:
    """Return a dataset as it is, and the results of a probe's direct call as a dataset."""
    results = as_xarray(results)
    require(results, xr.Dataset, "The results", "an xarray Dataset, or all that a probe returns")
    return results


def array_of_numbers(values: Any, name: str) -> xr.DataArray:
    """Return an array of numbers as xarray's. Results with a single variable stand for that one."""
    values = as_xarray(values)
    if isinstance(values, xr.Dataset):
        if len(values) != 1:
            raise InputError(
                f"{name} must be one variable of these results, as in results[name]. "
                + suggest("", map(str, values))
            )
        (values,) = values.values()
    require(values, xr.DataArray, name)
    if values.dtype.kind in "US":
        raise InputError(f"{name} must hold numbers, not text. Choose another variable.")
    return values


def require_steps(results: Any) -> None:
    """Refuse the results of a single model, for a figure that follows training."""
    results = as_xarray(results)
    if isinstance(results, xr.Dataset | xr.DataArray) and "step" not in results.dims:
        raise InputError(
            "This figure follows training, so it needs results with the axis 'step'. These have "
            "none, as when a probe is called on one model or one step is selected. Give it "
            "run.metrics, or what run.replay(probe) returns."
        )


def select_variables(results: Any, names: Sequence[str], probe: str) -> xr.Dataset:
    """Select these variables of the results, or say that `probe` is what records them."""
    results = dataset(results)
    for name in names:
        if name not in results:
            raise InputError(
                f"These results have no '{name}'. For the results of the {probe} probe, use "
                f"run.replay('{probe}'), or call that probe on a model."
            )
    return results[list(names)]


def require_choice(given: Any, valid: Iterable[Hashable], what: str) -> None:
    """Refuse a name that is not among the valid ones, and offer the nearest."""
    require(given, str, f"The {what}", "a name")
    names = list(map(str, valid))
    if given not in names:
        raise InputError(f"These results have no {what} '{given}'. {suggest(given, names)}")


def require_label(results: xr.Dataset | xr.DataArray, axis: str, label: Any) -> None:
    """Refuse a label that `.sel` would not find along this axis."""
    if getattr(label, "shape", None) == ():
        label = label.item()
    if not isinstance(label, int | float | str):
        raise InputError(f"The {axis} must be one number, not {type(label).__name__}.")
    labels = results[axis].values.tolist()
    if label in labels:
        return
    if len(labels) > _MAX_LISTED_LABELS:
        labels = [*labels[:3], "...", labels[-1]]
    listed = ", ".join(map(str, labels))
    raise InputError(f"These results have no {axis} {label!r}. They have: {listed}.")


def with_axes(results: Results, *axes: str) -> Results:
    """Return the results, which must have these axes and may have more."""
    for axis in axes:
        if axis in _MAY_BE_SELECTED and axis in results.coords and not results[axis].ndim:
            results = results.expand_dims(axis)
        if axis not in results.dims:
            present = ", ".join(map(str, results.dims)) or "none"
            raise InputError(
                f"This figure needs results with the axis '{axis}', and their axes are: {present}. "
                "Give it results from which that axis has not been selected or averaged out."
            )
    return results


def only_axes(results: Results, *axes: str) -> Results:
    """Return the results over just these axes, in this order. Any other must have one entry."""
    results = with_axes(results, *axes)
    others = [dim for dim in results.dims if dim not in axes]
    several = [str(dim) for dim in others if results.sizes[dim] != 1]
    if several:
        choice = ", ".join(f"{dim}=0" for dim in several)
        raise InputError(
            f"This figure shows one {' and one '.join(several)}. Select first, as in "
            f".isel({choice}). For a probe that was called directly, select from "
            "jaxattn.as_dataset(results)."
        )
    return results.squeeze(others).transpose(*axes)


def one_member(results: Any, member: Any) -> xr.Dataset:
    """Select one member's results through training, at the steps at which it has any."""
    require_steps(results)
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
