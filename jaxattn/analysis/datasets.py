"""Results as labelled xarray datasets, and those as CSV or netCDF files."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxattn.errors import InputError
from jaxattn.runtime.files import atomically, reading
from jaxattn.runtime.paths import local_path
from jaxattn.store import COPY_DISTANCE, Table

MAX_CSV_ROWS = 20_000_000


def from_table(table: Table, members: Sequence[int]) -> xr.Dataset:
    """A table of these members' results, as a dataset over member, step and their own axes."""
    shared = {"member": list(members), "step": table.steps}
    require_distinct_names(table.values, [dim for axes in table.axes.values() for dim, _ in axes])
    # Results whose axes have the same labels are built together, since merging is slow.
    parts: list[tuple[dict, dict]] = [({}, dict(shared))]
    for name, array in table.values.items():
        axes = {dim: list(labels) for dim, labels in table.axes.get(name, ())}
        variables, coords = parts[0]
        if any(coords.get(dim, labels) != labels for dim, labels in axes.items()):
            variables = {}
            coords = dict(shared)
            parts.append((variables, coords))
        variables[name] = (["member", "step", *axes], array.swapaxes(0, 1))
        coords.update(axes)
    each = [xr.Dataset(*part) for part in parts]
    joined = each[0] if len(each) == 1 else xr.merge(each, join="outer")
    # As a coordinate, it stays with any result that is selected.
    return joined.set_coords(COPY_DISTANCE) if COPY_DISTANCE in joined else joined


def join(parts: Sequence[xr.Dataset], swept: Mapping[int, Mapping[str, Any]]) -> xr.Dataset:
    """Join datasets of some members at some steps. What a member lacks, such as a layer, is NaN."""
    members = sorted(swept)
    settings = setting_coordinates("member", [swept[member] for member in members])
    by_members = defaultdict(list)
    for part in parts:
        if part.sizes["step"]:
            by_members[tuple(part.member.values)].append(part)
    if not by_members:
        return xr.Dataset(coords={"step": [], "member": members} | settings)

    whole = [_concatenated(same, "step") for same in by_members.values()]
    results = {name for part in whole for name in part.data_vars}
    require_distinct_names(results, {dim for part in whole for dim in part.dims}, settings)
    joined = _concatenated(whole, "member")
    if joined.sizes["member"] < len(members):
        joined = joined.reindex(member=members)
    if COPY_DISTANCE in joined.coords:
        distances = np.nan_to_num(joined[COPY_DISTANCE].values)
        joined = joined.drop_vars(COPY_DISTANCE)
        if distances.any():
            joined = joined.assign_coords({COPY_DISTANCE: (("member", "step"), distances)})
    return joined.assign_coords(settings)


def _concatenated(parts: list[xr.Dataset], dim: str) -> xr.Dataset:
    """In order along `dim`. Each call of xarray takes milliseconds, so none is wasted."""
    joined, *others = sorted(parts, key=lambda part: part.indexes[dim][0])
    if others:
        joined = xr.concat(
            [joined, *others], dim, coords="minimal", compat="override", join="outer"
        )
    return joined if joined.indexes[dim].is_monotonic_increasing else joined.sortby(dim)


def as_dataset(results: Mapping[str, Any]) -> xr.Dataset:
    """Turn what a probe returns into an xarray dataset, to select from or compute with.

    The figures and `save` do this themselves.

    Args:
        results: `Labelled` arrays by name, from calling a probe on a model.

    Returns:
        A dataset with a variable for each result, over the axes that the probe named.
    """
    if not isinstance(results, Mapping):
        raise InputError(f"as_dataset needs the results of a probe, not {results!r:.80}.")
    return xr.Dataset({name: as_xarray(result) for name, result in results.items()})


def as_xarray(results: Any) -> Any:
    """Convert a `Labelled` array, or a dict of them. Anything else is returned as it is."""
    if isinstance(results, dict) and results and all(map(_is_labelled, results.values())):
        return as_dataset(results)
    return results.to_xarray() if _is_labelled(results) else results


def _is_labelled(result: Any) -> bool:
    """Judged by its methods, since importing `Labelled` would load JAX."""
    return hasattr(result, "to_xarray") and hasattr(result, "dims")


def require_distinct_names(
    results: Iterable[Any], axes: Iterable[Any], settings: Iterable[Any] = ()
) -> None:
    """Results, axes and swept settings share one namespace, in which one would hide another."""
    counts = Counter([*set(results), *set(axes), *set(settings)])
    shared = [name for name, count in counts.items() if count > 1]
    if shared:
        raise InputError(
            f"'{min(shared)}' names two of a probe's result, an axis and a swept setting. Rename "
            "it in your probe or task."
        )


def setting_coordinates(dim: str, settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A coordinate for each key. Where a key does not apply, it is NaN or empty text."""
    coordinates = {}
    for key in dict.fromkeys(key for swept in settings for key in swept):
        values = [swept.get(key) for swept in settings]
        if all(value is None or isinstance(value, int | float) for value in values):
            column = [np.nan if value is None else value for value in values]
        else:
            column = [_as_text(value) for value in values]
        coordinates[key] = (dim, column)
    return coordinates


def _as_text(value: Any) -> Any:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def check_output_path(path: str | os.PathLike) -> Path:
    path = local_path(path)
    if path.suffix.lower() not in (".csv", ".nc") or path.is_dir():
        raise InputError(f"Cannot write results to {path}. Name a file that ends in .csv or .nc.")
    return path


def save(results: xr.Dataset | xr.DataArray | Mapping[str, Any], path: str | os.PathLike) -> None:
    """Write results to a file, in the format that its name says.

    Args:
        results: A dataset such as `run.metrics`, one of its variables, or what a probe returns.
        path: A name that ends in `.nc` for netCDF, or in `.csv` for a table in long form, which
            has one row for each value.
    """
    path = check_output_path(path)
    results = as_xarray(results)
    if not isinstance(results, xr.Dataset | xr.DataArray):
        raise InputError(f"save needs a dataset, such as run.metrics, not {results!r:.80}.")
    if isinstance(results, xr.DataArray):
        results = results.to_dataset(name=results.name or "result")
    with atomically(path) as scratch:
        if path.suffix.lower() == ".nc":
            as_netcdf(results).to_netcdf(scratch, engine="h5netcdf")
        else:
            _long_form(results).to_csv(scratch, index=False)


def as_netcdf(results: xr.Dataset) -> xr.Dataset:
    """HDF5 reads a slash as a folder, so `attn/mean` becomes `attn.mean`."""
    names = [name for name in (*results.variables, *results.dims) if "/" in str(name)]
    return results.rename({name: str(name).replace("/", ".") for name in names})


def load(path: Path, hint: str) -> xr.Dataset:
    with reading(path, hint):
        return xr.load_dataset(path, engine="h5netcdf")


def kept(out: Path | None, request: str, measure: Callable[[], xr.Dataset]) -> xr.Dataset:
    """Measure, unless the folder `out` has kept the results of this same request."""
    if out is None:
        return measure()
    path = out / "finished" / f"{hashlib.sha256(request.encode()).hexdigest()[:24]}.nc"
    if not path.is_file():
        save(measure(), path)
    return load(path, "Delete it: it is recomputed when it is missing.")


def _long_form(results: xr.Dataset) -> Any:
    import pandas as pd

    rows = sum(array.size for array in results.values())
    if rows > MAX_CSV_ROWS:
        raise InputError(
            f"{rows:,} rows is past the CSV limit of {MAX_CSV_ROWS:,}. Use a .nc file."
        )
    taken = {"variable", "value"} & {*results.coords, *results.dims}
    results = results.rename({name: f"{name}_label" for name in taken})
    frames = [
        array.expand_dims(variable=[name]).to_dataframe("value").reset_index().convert_dtypes()
        for name, array in results.items()
    ]
    frame = pd.concat(frames) if frames else pd.DataFrame(columns=["variable", "value"])
    leading = [name for name in frame.columns if name not in ("variable", "value")]
    frame = frame[[*leading, "variable", "value"]].rename(columns=_inert)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(_inert)
    return frame


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
