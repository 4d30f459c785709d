"""Any recorded result of one member, as a few named lines against the step."""

import numpy as np
import xarray as xr

from jaxattn.analysis.highlights import entry_label
from jaxattn.analysis.last_results import further_results
from jaxattn.analysis.timeline import Timeline
from jaxattn.store.evaluation_sets import HARD, HELD_OUT

_MOST_LINES = 8


def lines_of(results: xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    """Return a line for each entry of a result, or of many entries the highest, mean and lowest."""
    values = results[name].astype(float)
    dims = [str(dim) for dim in values.dims if dim != "step"]
    if values.size > _MOST_LINES * values.sizes["step"]:
        return {"highest": values.max(dims), "mean": values.mean(dims), "lowest": values.min(dims)}
    shape = tuple(values.sizes[dim] for dim in dims)
    lines = {}
    for entry in np.ndindex(shape):
        line = values.isel(dict(zip(dims, entry, strict=True)))
        lines[entry_label(line, dims) or name] = line
    return _without_empty(lines)


def panel_names(results: xr.Dataset) -> list[str]:
    """Return the further results that get a panel. What even attention gives is drawn in those."""
    curves = [str(name) for name, values in results.items() if "step" in values.dims]
    names = further_results(curves)
    baselines = {f"{name}_uniform" for name in names}
    return [name for name in names if name not in baselines]


def baselines_of(results: xr.Dataset, name: str) -> dict[str, xr.DataArray]:
    """Return a line for each of a result's baselines, such as a bigram model or even attention.

    Where even attention gives layers different values, the line is the highest.
    """
    lines = {}
    of_task = results.get(f"baseline_{name}")
    if of_task is not None:
        for label in of_task.dropna("baseline", how="all").baseline.values:
            lines[f"{label} model"] = of_task.sel(baseline=label)
    uniform = results.get(f"{name}_uniform")
    if uniform is not None and name != "loss":
        lines["uniform"] = uniform.max([dim for dim in uniform.dims if dim != "step"])
    return lines


def further_accuracies(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the accuracy on the training examples, and by token if answers have several."""
    lines = {}
    if "train_accuracy" in results:
        lines["on training examples"] = results.train_accuracy
    if "token_accuracy" in results and _differ(results.token_accuracy, results.accuracy):
        lines["by token"] = results.token_accuracy
        if "train_token_accuracy" in results:
            lines["by token, on training examples"] = results.train_token_accuracy
        for label, baseline in baselines_of(results, "token_accuracy").items():
            lines[f"by token, {label}"] = baseline
    return _without_empty(lines)


def accuracies_by_set(results: xr.Dataset, timeline: Timeline) -> dict[str, xr.DataArray]:
    """Return the accuracy on each further set, and that of the weights alone if steering helps."""
    name = "token_accuracy" if timeline.unit == "token" else "accuracy"
    if f"{name}_by_set" not in results:
        return {}
    by_set = results[f"{name}_by_set"]
    lines = {}
    for label in by_set["set"].values.tolist():
        line = by_set.sel(set=label)
        if label == HELD_OUT and _differ(line, results[name]):
            lines["the weights alone"] = line
        elif label not in (HELD_OUT, HARD):
            lines[f"on {label}"] = line
    return _without_empty(lines)


def _differ(first: xr.DataArray, second: xr.DataArray) -> bool:
    return bool((abs(first - second) > 1e-6).any())


def _without_empty(lines: dict[str, xr.DataArray]) -> dict[str, xr.DataArray]:
    return {label: line for label, line in lines.items() if line.notnull().any()}
