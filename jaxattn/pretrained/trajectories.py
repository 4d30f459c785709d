"""Several checkpoints of one model, laid along a step axis like that of a trained run."""

import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from numbers import Integral

import numpy as np
import xarray as xr

from jaxattn.errors import InputError

_NUMBER = r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d+)?)([km]?)(?![a-z\d])"
_WORDS = "steps?|iters?|iteration|updates?|(?<![a-z])ba", "checkpoint|ckpt|chkpt"
_STEPS = [re.compile(rf"(?:{words})[-_= ]?{_NUMBER}", re.I) for words in _WORDS]
_STEPS.append(re.compile(r"^(\d+)()$"))
_STAGE = re.compile(r"(?:stage|phase)[-_= ]?(\d+)", re.I)
_LAST = re.compile(r"(?<![a-z])(final|last|latest|main)(?![a-z])", re.I)
_UNITS = {"": 1, "k": 10**3, "m": 10**6}
_MEND = "Give the real ones with steps= (--steps)."


def steps_of(names: Sequence[str], given: Sequence[int] | None) -> list[int]:
    """Return the steps given, or read them from names such as `step1000` or `checkpoint-5k`."""
    if given is not None:
        steps = list(given)
        if not all(isinstance(step, Integral) for step in steps) or not (
            len(set(steps)) == len(steps) == len(names)
        ):
            raise InputError(f"steps needs {len(names)} different whole numbers, not {given}.")
        return list(map(int, steps))
    places = list(map(_place, _without_common_folders(names)))
    if len(names) == 1:
        return [int(places[0][1]) if places[0] and places[0][1] < np.inf else 0]
    if len(set(filter(None, places))) < len(names):
        why = "The names do not each give a step of their own, so steps count 0, 1, ..."
        warnings.warn(f"{why} in the order given. {_MEND}", stacklevel=4)
        return list(range(len(names)))
    ordered = sorted(filter(None, places))
    numbered = [int(step) for _, step in ordered if step < np.inf]
    if numbered != sorted(set(numbered)):
        why = "Each stage counts its steps anew, so steps count 0, 1, ... in the order of training."
        warnings.warn(f"{why} {_MEND}", stacklevel=4)
        numbered = list(range(len(names)))
    elif len(numbered) < len(names):
        numbered.append(numbered[-1] + 1)
        why = f"The last checkpoint's name has no step, so it is put at {numbered[-1]}."
        warnings.warn(f"{why} {_MEND}", stacklevel=4)
    return [numbered[ordered.index(place)] for place in places if place]


def _without_common_folders(names: Sequence[str]) -> list[list[str]]:
    """A number in a folder that all of them lie in is not their step."""
    paths = [re.split(r"[/@]", name.rstrip("/")) for name in names]
    shared = next(n for n in count() if any(len(p) == n + 1 or p[n] != paths[0][n] for p in paths))
    return [path[shared:] for path in paths]


def _place(path: Sequence[str]) -> tuple[float, float] | None:
    """The stage and the step, from the innermost part of a path that has one."""
    stage = max(map(int, _STAGE.findall("/".join(path))), default=0)
    for part in reversed(path):
        for number, unit in (found for step in _STEPS for found in step.findall(part)[-1:]):
            return stage, round(float(re.sub("[,_]", "", number)) * _UNITS[unit.lower()])
    return (np.inf, np.inf) if _LAST.search(path[-1]) else None


def warn_of_repeats(
    name: str, own: Mapping[str, str], others: Mapping[str, Mapping[str, str]]
) -> None:
    """Compare the digests of a checkpoint's tensors. Gains and biases may well stay the same."""
    matrices = [key for key in own if not key.endswith((".scale", ".bias"))]
    shared = {n: [k for k in matrices if one.get(k) == own[k]] for n, one in others.items()}
    twin = max(shared, key=lambda n: (others[n] == own, len(shared[n])), default="")
    if others.get(twin) == own:
        warnings.warn(f"{name} has the same weights as {twin}.", stacklevel=2)
    elif same := shared.get(twin):
        warnings.warn(
            f"{name} repeats {len(same)} of its {len(matrices)} weight matrices from {twin}, such "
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
    by_step = xr.concat(each, "step", data_vars="all", coords="different", compat="equals")
    labels = {"step": list(results), "checkpoint": ("step", names), "digest": ("step", digests)}
    return by_step.assign_coords(labels).sortby("step").expand_dims(member=[0])
