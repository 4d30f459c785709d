"""The examples that a member was trained on: a step's batch, and a table of a window's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxattn.examples import Example
from jaxattn.heuristics import is_answered
from jaxattn.runs.run_history import RunHistory
from jaxattn.tasks import Task
from jaxattn.tasks.tabular import TabularTask
from jaxattn.training.config import Config
from jaxattn.training.programs import Programs
from jaxattn.training.sets.held_out import as_set, describe_each, with_shallow
from jaxattn.training.step.batches import training_batch, training_places
from jaxattn.training.step.update import stage_of

ANSWERED_BY = "answered_by_"


def batch_at(history: RunHistory, member: int, step: int, device: Any) -> tuple[Task, Example]:
    """The batch of the update that leads to `step`, and the task of its stage."""
    programs = history.group(member, device).programs
    numbers = history.config(member).numbers()
    stage = 0
    if programs.config.train.curriculum:
        due = programs.for_one_member("stage", stage_of, np.int32(0))
        stage = int(due(device, numbers, np.int32(step)))

    def draw(config: Config, step: Any, data: Any) -> Example:
        return training_batch(config.in_stage(stage), step, data[stage])

    program = programs.for_one_member(f"batch {stage}", draw, np.int32(0), programs.data_shapes)
    data = program.placed(device, programs.data_on(device))
    batch = program(device, numbers, np.int32(step), data)
    return programs.config.tasks[stage], jax.device_get(batch)


def rows_trained_on(
    history: RunHistory, member: int, steps: Sequence[int], device: Any
) -> Int[np.ndarray, "step example"]:
    """The row of each example in these steps' batches: that of its table, or else a new one."""
    programs = history.group(member, device).programs
    task = _table_of(programs)
    shape = (len(steps), programs.config.batch_size)
    if task is None:
        return np.arange(np.prod(shape)).reshape(shape)
    program = programs.for_one_member("places", training_places, np.int32(0))
    places_at = partial(program, device, history.config(member).numbers())
    places = np.array([places_at(np.int32(step)) for step in steps])
    return task.row_numbers(held_out=False)[places]


def _table_of(programs: Programs) -> TabularTask | None:
    """Under a curriculum, each stage has a table of its own."""
    task = programs.config.task
    return task if isinstance(task, TabularTask) and not programs.config.train.curriculum else None


def describe_rows(
    history: RunHistory, member: int, steps: Sequence[int], rows: np.ndarray, device: Any
) -> pd.DataFrame:
    """The text and strata of these sorted `rows`, and which shortcuts answer each."""
    programs = history.group(member, device).programs
    task = _table_of(programs)
    if task is None:
        parts = []
        for step in steps:
            stage, batch = batch_at(history, member, step, device)
            parts.append(_columns(programs, stage, batch, device) | {"step": [step] * len(batch)})
        return pd.concat(map(pd.DataFrame, parts)).set_index(rows)

    places = np.searchsorted(task.row_numbers(held_out=False), rows)
    columns = _columns(programs, task, task.take(task.side(held_out=False), places), device)
    for name, cells in task.columns_of(places, held_out=False).items():
        if name in task.level_names:
            columns[name] = cells
        elif name not in task.strata:
            columns[f"{name}_in_file" if name in columns else name] = cells
    return pd.DataFrame(columns, rows)


def _columns(programs: Programs, task: Task, batch: Example, device: Any) -> dict[str, Any]:
    guesses = with_shallow(programs, as_set(task, batch), device).heuristics
    answered = {ANSWERED_BY + name: is_answered(batch, guess) for name, guess in guesses.items()}
    return dict(batch.strata) | answered | {"text": describe_each(task, batch)}
