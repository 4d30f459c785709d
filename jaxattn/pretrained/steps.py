"""The training step of each checkpoint, from its trainer_state.json or its name."""

import json
import re
import warnings
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from jaxattn.errors import InputError
from jaxattn.runtime.paths import local_path, read_text

TRAINER_STATE = "trainer_state.json"
_MOST_STATE_BYTES = 500_000_000  # It holds the whole log.
_NUMBER = r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d+)?)([km]?)(?![a-z\d])"
# Each gives a number and its unit. The first that matches decides.
_STEPS = [
    re.compile(rf"(?:steps?|iters?|iteration|updates?|(?<![a-z])ba)[-_= ]?{_NUMBER}", re.I),
    re.compile(rf"(?:checkpoint|ckpt|chkpt)[-_= ]?{_NUMBER}", re.I),
    re.compile(r"^(\d{1,15})()$"),  # A commit's hash is longer, even if it has no letter.
]
_STAGE = re.compile(r"(?:stage|phase)[-_= ]?(\d+)", re.I)
_UNITS = {"": 1, "k": 10**3, "m": 10**6}


class Place(NamedTuple):
    """Where in training a checkpoint lies. Each stage may count its steps anew."""

    stage: int
    step: int


def steps_of(names: Sequence[str], places: Sequence[Place | None]) -> list[int]:
    """Return the step of each checkpoint. No step is made up to stand beside real ones."""
    known = [place for place in places if place is not None]
    if not known:
        if len(names) > 1:
            warnings.warn(
                "None of these models has a step, so they are numbered 0, 1, ... in the order "
                "given. If they are checkpoints, give their steps with steps= (--steps).",
                stacklevel=4,
            )
        return list(range(len(names)))
    if len(known) < len(names):
        raise unknown_steps(f"{names[places.index(None)]} has no step", names)
    for place in known:
        if known.count(place) > 1:
            raise unknown_steps(f"Two checkpoints are of step {place.step}", names)
    in_order = [place.step for place in sorted(known)]
    if in_order != sorted(set(in_order)):
        raise unknown_steps("Each stage counts its steps anew", names)
    return [place.step for place in known]


def unknown_steps(cause: str, names: Sequence[str]) -> InputError:
    """Return the error that asks the user for the steps of these checkpoints."""
    listed = ", ".join(Path(name).name for name in names)
    return InputError(
        f"{cause}. Name only the checkpoints that you want, or give the step of each with "
        f"steps= (--steps), in this order: {listed:.600}."
    )


def checked_steps(given: Sequence[int], checkpoints: int) -> list[int]:
    """Require a different whole number for each of the checkpoints."""
    steps = list(given)
    are_whole = all(isinstance(step, Integral) for step in steps)
    if not are_whole or len(steps) != checkpoints or len(set(steps)) < len(steps):
        raise InputError(f"steps needs {checkpoints} different whole numbers, not {given}.")
    return [int(step) for step in steps]


def places_of(folders_or_names: Sequence[str]) -> list[Place | None]:
    """Find each checkpoint's place. What a Trainer recorded in a folder outranks its name."""
    paths = _without_common_folders(folders_or_names)
    places = []
    for name, path in zip(folders_or_names, paths, strict=True):
        recorded = _recorded_step(local_path(name) / TRAINER_STATE)
        if recorded is None:
            places.append(named_place(path))
        else:
            places.append(Place(stage=_stage(path), step=recorded))
    return places


def named_place(path: Sequence[str]) -> Place | None:
    """Read the innermost part of a path that has a step, such as `step1000` or `checkpoint-5k`."""
    for part in reversed(path):
        for pattern in _STEPS:
            matches = pattern.findall(part)
            if matches:
                digits, unit = matches[-1]
                number = float(re.sub("[,_]", "", digits))
                step = round(number * _UNITS[unit.lower()])
                return Place(stage=_stage(path), step=step)
    return None


def _stage(path: Sequence[str]) -> int:
    stages = [int(number) for number in _STAGE.findall("/".join(path))]
    return max(stages, default=0)


def _recorded_step(state: Path) -> int | None:
    if not state.is_file():
        return None
    try:
        step = json.loads(read_text(state, _MOST_STATE_BYTES))["global_step"]
    except (json.JSONDecodeError, RecursionError, KeyError, TypeError):
        step = None
    if not isinstance(step, int):
        raise InputError(
            f"{state} has no global_step that can be read. Delete it, or give the step of each "
            "checkpoint with steps= (--steps)."
        )
    return step


def _without_common_folders(names: Sequence[str]) -> list[list[str]]:
    """A number in a folder that all of them lie in is not their step."""
    paths = [re.split(r"[/@]", name.rstrip("/")) for name in names]
    while all(len(path) > 1 for path in paths):
        outermost = {path[0] for path in paths}
        if len(outermost) != 1:
            break
        paths = [path[1:] for path in paths]
    return paths
