"""Several checkpoints of one model, laid along a step axis like that of a trained run."""

import warnings
from collections.abc import Mapping

import numpy as np
import xarray as xr

from jaxattn.errors import InputError


def warn_of_repeats(
    name: str, own: Mapping[str, str], others: Mapping[str, Mapping[str, str]]
) -> None:
    """Compare the digests of a checkpoint's learnt matrices with those of the others."""
    shared = {
        other: [key for key in own if digests.get(key) == own[key]]
        for other, digests in others.items()
    }
    twin = max(shared, key=lambda other: len(shared[other]), default="")
    same = shared.get(twin)
    if not same:
        return
    if len(same) == len(own):
        warnings.warn(f"{name} has the same weights as {twin}.", stacklevel=2)
    else:
        warnings.warn(
            f"{name} repeats {len(same)} of its {len(own)} weight matrices from {twin}, such "
            f"as {same[0]}. Unless those were frozen, a file is a copy from another step.",
            stacklevel=2,
        )


def trajectory(results: Mapping[int, xr.Dataset]) -> xr.Dataset:
    """Join the results of several checkpoints along `step`, as the one member of a run."""
    each = list(results.values())
    names, digests = ([one[key].item() for one in each] for key in ("checkpoint", "digest"))
    for name, one in zip(names, each, strict=True):
        tokens, first = (own.get("token_id", 0) for own in (one, each[0]))
        if one.sizes != each[0].sizes or not np.array_equal(tokens, first):
            raise InputError(
                f"{name} has other shapes or tokens than {names[0]}, so they are not one "
                "trajectory. Score them apart."
            )
    commits = [one.commit.item() if "commit" in one.coords else "" for one in each]
    each = [one.drop_vars("commit", errors="ignore") for one in each]
    by_step = xr.concat(each, "step", data_vars="all", coords="different", compat="equals")
    labels = {"step": list(results), "checkpoint": ("step", names), "digest": ("step", digests)}
    if any(commits):
        labels["commit"] = ("step", commits)
    return by_step.assign_coords(labels).sortby("step").expand_dims(member=[0])
