"""Whether an accelerator would train faster than the disk can save, found by a short trial."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxattn.runtime.files import atomically
from jaxattn.settings import nest
from jaxattn.store.checkpoints import write_checkpoint
from jaxattn.training.chunks import no_steps
from jaxattn.training.group import Group
from jaxattn.training.plans.resources import by_compilation, disk_bytes, every_within
from jaxattn.training.sets.held_out import draw_examples
from jaxattn.training.sizes import on_accelerator

_LEAST_BYTES = 4 * 10**9  # Less than this is saved in seconds, which would not repay the trial.
_TRIAL_STEPS = 8
_TRIAL_BYTES = 256 * 2**20


@dataclass(frozen=True)
class DiskBound:
    """A run that would wait for the disk.

    Attributes:
        training_seconds: About how long its steps and evaluations take.
        saving_seconds: About how long it takes to save them.
        every: The `checkpoint.every` with which saving would keep up, if there is one.
    """

    training_seconds: float
    saving_seconds: float
    every: int | None

    def describe(self) -> str:
        """Return a sentence on the two times, and one on the mend."""
        hint = "Choose a faster disk."
        if self.every:
            hint = f"With checkpoint.every={self.every} it would keep up."
        return (
            f"The disk sets the pace: saving takes about {self.saving_seconds:,.0f} s, and "
            f"training {self.training_seconds:,.0f} s. {hint}"
        )


def disk_bound(groups: Sequence[Group], devices: Sequence[Any], near: Path) -> DiskBound | None:
    """For unfinished groups that are compiled, and are to be saved in or below `near`."""
    if not on_accelerator():
        return None
    needed = disk_bytes(groups, todo=True)
    if needed < _LEAST_BYTES:
        return None
    timed = {
        (one.programs, one.size): seconds_of(one, devices[0]) for one in by_compilation(groups)
    }
    training = 0.0
    for group in groups:
        step, evaluation = timed[group.programs, group.size]
        for first, last in group.gaps():
            training += (last - first + 1) * step
            training += len(group.config.evaluate.steps(first, last)) * evaluation
    training /= min(len(devices), len(groups))
    rate = _bytes_per_second(groups[0], devices[0], near)
    if needed <= rate * training:
        return None
    return DiskBound(
        training_seconds=training,
        saving_seconds=needed / rate,
        every=every_within(groups, rate * training),
    )


def seconds_of(group: Group, device: Any, steps: int = _TRIAL_STEPS) -> tuple[float, float]:
    """Of one step and of one evaluation of a whole group."""
    state = group.initial_state(device)
    params = group.first_chunk(state).params
    examples = draw_examples(group.programs, device).as_batch()
    state = jax.device_put(state, device)
    for _ in range(2):  # The first turn loads the programs onto the device.
        began = time.perf_counter()
        list(group.unroll(device, state, 0, steps, no_steps))
        stepped = time.perf_counter()
        group.evaluate(group.programs.recorded_probes, params, examples, device)
    return (stepped - began) / steps, time.perf_counter() - stepped


def _bytes_per_second(group: Group, device: Any, near: Path) -> float:
    """Of saving as a run does, into a folder that is removed at once."""
    params = group.initial_state(device).params
    step_bytes = len(group.members) * group.programs.param_bytes
    steps = max(1, _TRIAL_BYTES // step_bytes)
    block = nest({name: np.stack([array] * steps) for name, array in params.items()})
    with tempfile.TemporaryDirectory(prefix=".trial-", dir=near) as folder:
        write_checkpoint(Path(folder, "first"), {"one": np.ones(1)})  # This imports Orbax.
        began = time.perf_counter()
        with atomically(Path(folder, "block")) as scratch:
            write_checkpoint(scratch, block)
        return steps * step_bytes / (time.perf_counter() - began)
