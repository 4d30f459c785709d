"""Any recorded result of one member, as a few named lines against the step."""

import numpy as np
import xarray as xr

from jaxattn.analysis.highlights import entry_label

_MOST_LINES = 8


def lines_of(own: xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    """A line for each entry, or of many entries the highest, mean and lowest."""
    values = own[name].astype(float)
    dims = [str(dim) for dim in values.dims if dim != "step"]
    if values.size > _MOST_LINES * values.sizes["step"]:
        return {"highest": values.max(dims), "mean": values.mean(dims), "lowest": values.min(dims)}
    lines = {}
    for at in np.ndindex(*(values.sizes[dim] for dim in dims)):
        line = values.isel(dict(zip(dims, at, strict=True)))
        lines[entry_label(line, dims) or name] = line
    return {label: line for label, line in lines.items() if line.notnull().any()}


def baselines_of(own: xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    baselines = own.get(f"baseline_{name}")
    if baselines is None:
        return {}
    baselines = baselines.dropna("baseline", how="all")
    return {f"{label} model": baselines.sel(baseline=label) for label in baselines.baseline.values}


def further_accuracies(own: xr.Dataset) -> dict[str, xr.DataArray]:
    """Accuracy on the training examples, and by token if answers have several."""
    lines = {"on training examples": own.get("train_accuracy")}
    if "token_accuracy" in own and (abs(own.token_accuracy - own.accuracy) > 1e-6).any():
        lines["by token"] = own.token_accuracy
        lines["by token, on training examples"] = own.get("train_token_accuracy")
        lines |= {f"by token, {k}": v for k, v in baselines_of(own, "token_accuracy").items()}
    return {name: line for name, line in lines.items() if line is not None and line.notnull().any()}
