"""Finding the shortcuts that a member follows, when its task names none."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxattn.analysis.rules import Finder, followed_rules
from jaxattn.analysis.timeline import Shortcut
from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes.behaviour import TopAnswers
from jaxattn.runs.measure import measure
from jaxattn.runs.run_history import RunHistory
from jaxattn.runtime.compiling import Compiled
from jaxattn.settings.phases import PhaseRules
from jaxattn.tasks import Task
from jaxattn.training.step.batches import TRAIN, example_batch, stream_key

_TRAINING_EXAMPLES = 4096


def top_answers(
    history: RunHistory, member: int, steps: Sequence[int], device: Any
) -> xr.DataArray:
    """One member's answers, over step, example and answer position."""
    task = history.group(member, device).config.task
    if history.examples(member, device).answer.dtype.kind == "f":
        raise InputError(f"Shortcuts need answers that are classes, and {task.name} has numbers.")
    results = measure(history, [TopAnswers()], steps, [member])
    return results.top_answer.isel(member=0).reset_coords(drop=True).astype(np.int32)


def find_shortcuts(
    history: RunHistory, member: int, answers: xr.DataArray, rules: PhaseRules, device: Any
) -> tuple[list[Shortcut], dict[str, np.ndarray]]:
    """A member's shortcuts, and each one's answers to the evaluation examples, by its name."""
    programs = history.group(member, device).programs
    task = programs.config.task
    trained = programs.once("training sample", partial(_training_sample, task, device))
    finder = Finder(history.examples(member, device), trained, task.vocabulary, task.outputs)
    return followed_rules(finder, answers, member, task.outputs, rules)


def _training_sample(task: Task, device: Any) -> Example:
    def draw() -> Example:
        return example_batch(task, stream_key(TRAIN, 0), _TRAINING_EXAMPLES)

    return jax.device_get(Compiled(draw)(device))
