"""Results as labelled xarray datasets, and those as CSV or netCDF files."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxattn.errors import InputError
from jaxattn.runtime.files import atomically, reading
from jaxattn.runtime.paths import local_path
from jaxattn.store import COPY_DISTANCE, Table

MAX_CSV_ROWS = 20_000_000


def to_dataset(
    tables: Sequence[tuple[Sequence[int], Table]], swept: Mapping[int, Mapping[str, Any]]
) -> xr.Dataset:
    """Join each group's members and table. What a member lacks, such as a fourth layer, is NaN."""
    _require_distinct_names([table for _, table in tables], swept)
    parts = [_one_group(members, table) for members, table in tables if len(table.steps)]
    joined = xr.concat(parts, "member", join="outer") if parts else xr.Dataset(coords={"step": []})
    members = sorted(swept)
    joined = joined.reindex(member=members) if parts else joined.assign_coords(member=members)
    if COPY_DISTANCE in joined:  # As a coordinate, it stays with any result that is selected.
        distances = joined[COPY_DISTANCE].fillna(0)
        joined = joined.drop_vars(COPY_DISTANCE).assign_coords({COPY_DISTANCE: distances})
    return joined.assign_coords(setting_coordinates("member", [swept[m] for m in members]))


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


def _require_distinct_names(
    tables: Sequence[Table], swept: Mapping[int, Mapping[str, Any]]
) -> None:
    """Results, axes and swept settings share one namespace, in which one would hide another."""
    results = {name for table in tables for name in table.values}
    axes = {dim for table in tables for of_one in table.axes.values() for dim, _ in of_one}
    settings = {key for own in swept.values() for key in own}
    shared = (results & axes) | ((results | axes) & settings)
    if shared:
        raise InputError(
            f"'{min(shared)}' names two of a probe's result, an axis and a swept setting. Rename "
            "it in your probe or task."
        )


def _one_group(members: Sequence[int], table: Table) -> xr.Dataset:
    variables = {}
    for name, array in table.values.items():
        axes = {dim: list(labels) for dim, labels in table.axes.get(name, ())}
        coords = {"member": list(members), "step": table.steps, **axes}
        variables[name] = xr.DataArray(array.swapaxes(0, 1), dims=list(coords), coords=coords)
    return xr.merge([array.rename(name) for name, array in variables.items()], join="outer")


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
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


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
