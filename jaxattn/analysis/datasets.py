"""Results as labelled xarray datasets, and those as CSV or netCDF files."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxattn.errors import InputError
from jaxattn.store.files import atomically, reading
from jaxattn.store.tables import Table

MAX_CSV_ROWS = 20_000_000


def to_dataset(
    tables: Sequence[tuple[Sequence[int], Table]], swept: Mapping[int, Mapping[str, Any]]
) -> xr.Dataset:
    """Join each group's members and table. What a member lacks, such as a fourth layer, is NaN."""
    parts = [_one_group(members, table) for members, table in tables if len(table.steps)]
    joined = xr.concat(parts, "member", join="outer") if parts else xr.Dataset(coords={"step": []})
    members = sorted(swept)
    joined = joined.reindex(member=members) if parts else joined.assign_coords(member=members)
    return joined.assign_coords(setting_coordinates("member", [swept[m] for m in members]))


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
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".csv", ".nc") or path.is_dir():
        raise InputError(f"Cannot write results to {path}. Name a file that ends in .csv or .nc.")
    return path


def save(results: xr.Dataset | xr.DataArray, path: str | os.PathLike) -> None:
    """Write netCDF (`.nc`), or CSV (`.csv`) in long form: one row for each value."""
    path = check_output_path(path)
    if isinstance(results, xr.DataArray):
        results = results.to_dataset(name=results.name or "result")
    with atomically(path) as scratch:
        if path.suffix.lower() == ".nc":
            results.to_netcdf(scratch, engine="h5netcdf")
        else:
            _long_form(results).to_csv(scratch, index=False)


def load(path: Path, mend: str) -> xr.Dataset:
    with reading(path, mend):
        return xr.load_dataset(path, engine="h5netcdf")


def _long_form(results: xr.Dataset) -> Any:
    import pandas as pd

    if (rows := sum(array.size for array in results.values())) > MAX_CSV_ROWS:
        raise InputError(
            f"{rows:,} rows is past the CSV limit of {MAX_CSV_ROWS:,}. Use a .nc file."
        )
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
