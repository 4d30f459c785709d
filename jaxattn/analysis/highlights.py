"""The few entries of each result that a table or a page shows, with their baselines."""

import re

import numpy as np
import xarray as xr

from jaxattn.analysis.setting_names import describe_value

# A result's baseline, by the result's name or by the suffix that the baseline adds to it.
_BASELINES = {
    "patch_effect": ("patch_gap", "the whole input"),
    "edge_effect": ("edge_gap", "the whole input"),
    "edge_gap_estimate": ("edge_gap", "the whole input"),
    "ablation_effect": ("ablation_gap", "all at once"),
    "patch_moved": ("unpatched_moved", "unpatched"),
    "ablation_accuracy": ("unablated_accuracy", "unablated"),
    "circuit_faithfulness": ("random_faithfulness", "random edges"),
}
_SUFFIXES = ("uniform", "shuffled")
_MINOR = re.compile(
    r".*_(std|examples|uniform|shuffled|gap|normalised)|un(patched|ablated)_.*|random_faithfulness"
    r"|hard_accuracy|entropy|(swappable|prefix)_attention|(plane|unrotated)_.*|.*_circuit"
)
_NOT_CURVES = {"prompt", "example", "output"}


def highlights(own: xr.Dataset, most: int) -> dict[str, dict[str, xr.DataArray]]:
    """For each of one member's results, lines for the entries that end furthest from zero."""
    found = {}
    for name in map(str, own):
        values = own[name]
        is_curve = values.dtype.kind in "fiu" and not _NOT_CURVES & set(values.dims)
        if not is_curve or _MINOR.fullmatch(name) or not values.notnull().any():
            continue
        dims = [dim for dim in values.dims if dim != "step"]
        last = abs(values.dropna("step", how="all").isel(step=-1)).transpose(*dims).values
        strongest = np.argsort(-last, axis=None)[: min(most, np.sum(~np.isnan(last)))]
        places = [
            dict(zip(dims, np.unravel_index(at, last.shape), strict=True)) for at in strongest
        ]
        lines = {entry_label(values.isel(at), dims) or name: values.isel(at) for at in places}
        baselines = [(f"{name}_{suffix}", suffix) for suffix in _SUFFIXES]
        for key, label in [*baselines, _BASELINES.get(name, ("", ""))]:
            if key in own:
                lines[label] = own[key].isel(places[0], missing_dims="ignore")
        found[name] = lines
    return found


def entry_label(line: xr.DataArray, dims: list) -> str:
    at = {dim: line[dim].item() for dim in dims}
    if list(at) == ["source", "target"]:
        return "{source} → {target}".format(**at)
    head = [f"L{at.pop('layer')}H{at.pop('head')}"] if {"layer", "head"} <= at.keys() else []
    return ", ".join(head + [f"{dim} {describe_value(value)}" for dim, value in at.items()])
