"""Several checkpoints of one model, laid along a step axis like that of a trained run."""

import re
import warnings
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import xarray as xr

from jaxattn.errors import InputError

_STEP = re.compile(r"(?:step|checkpoint|iter)[-_=]?(\d+(?:\.\d+)?)([km]?)(?=$|[-_/])", re.I)
_UNITS = {"": 1, "k": 10**3, "m": 10**6}


def steps_of(names: Sequence[str], given: Sequence[int] | None) -> list[int]:
    """Return the steps given, or read them from names such as `step1000` or `checkpoint-5k`."""
    if given is not None:
        steps = list(given)
        if not all(isinstance(step, Integral) for step in steps) or not (
            len(set(steps)) == len(steps) == len(names)
        ):
            raise InputError(f"steps needs {len(names)} different whole numbers, not {given}.")
        return steps
    found = [matches[-1] for name in names if (matches := _STEP.findall(name))]
    steps = [round(float(number) * _UNITS[unit.lower()]) for number, unit in found]
    if len(set(steps)) == len(names):
        return steps
    if len(names) > 1:
        warnings.warn(
            "The names do not each give a step of their own, so steps count 0, 1, ... in the "
            "order given. Give the real ones with steps= (--steps).",
            stacklevel=3,
        )
    return list(range(len(names)))


def trajectory(results: Sequence[xr.Dataset], steps: Sequence[int]) -> xr.Dataset:
    """Join the scores of several checkpoints along `step`, as the one member of a run."""
    names = [str(one.checkpoint.item()) for one in results]
    for name, one in zip(names, results, strict=True):
        if one.sizes != results[0].sizes or not np.array_equal(one.token_id, results[0].token_id):
            raise InputError(
                f"{name} has other shapes or tokens than {names[0]}, so they are not one "
                "trajectory. Score them apart."
            )
    by_step = xr.concat(results, "step", data_vars="all", coords="different", compat="equals")
    digests = [one.digest.item() for one in results]
    labels = {"step": list(steps), "checkpoint": ("step", names), "digest": ("step", digests)}
    return by_step.assign_coords(labels).sortby("step").expand_dims(member=[0])
