"""Drawing an evaluation set, and comparing it with the one that a run stored."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxattn.errors import ChangedCodeError, InputError
from jaxattn.examples import Example
from jaxattn.model import Transformer
from jaxattn.runtime.compiling import Compiled
from jaxattn.store import EvaluationSet
from jaxattn.tasks import Task
from jaxattn.tasks.checks import check_examples, holds_answers
from jaxattn.tasks.finite import FiniteTask
from jaxattn.training.programs import Programs
from jaxattn.training.step.batches import evaluation_batch


def draw_examples(programs: Programs, device: Any) -> EvaluationSet:
    def draw() -> EvaluationSet:
        task = programs.config.task
        take = partial(evaluation_batch, programs.config)
        compiled = Compiled(take, name=programs.name_of("draw"))
        batch = take() if isinstance(task, FiniteTask) else jax.device_get(compiled(device))
        check_examples(task, batch)
        arrays, structure = jax.tree.flatten(batch)  # Once, and not for each example.
        each = (jax.tree.unflatten(structure, rows) for rows in zip(*arrays, strict=True))
        text = list(map(task.describe, each))
        guessing = np.mean(float(len(task.outputs)) ** -np.asarray(batch.mask).sum(axis=1))
        chance = guessing if task.chance is None else task.chance
        examples = EvaluationSet(
            text=text, chance=float(chance), **vars(batch), **_facts(task, batch)
        )
        require_no_leak(programs, examples)
        return examples

    return programs.once("evaluation set", draw)


def _facts(task: Task, batch: Example) -> dict[str, Any]:
    """What judging and showing the results needs to know of the task, so as to do without it."""
    is_language = batch.answer.shape == batch.tokens.shape and np.asarray(batch.mask)[:, 0].all()
    usual = "token_accuracy" if is_language and holds_answers(task, batch) else "accuracy"
    facts = {"metric": task.phase_metric or usual, "baselines": task.baseline_results(batch)}
    if isinstance(task, FiniteTask):
        counts = {"training": task.count(False), "held_out": task.count(True)}
        return facts | {
            "counts": counts | {"overlap": task.overlap()},
            "about": task.describe_data(),
        }
    return facts


def require_no_leak(programs: Programs, examples: EvaluationSet) -> None:
    task = programs.config.task
    model = programs.config.model
    is_encoder = isinstance(model, Transformer) and not model.causal
    if is_encoder and holds_answers(task, examples.as_batch()):
        raise InputError(
            f"model.causal=false lets a position see the next token, which in the task {task.name} "
            "is its answer. Keep the model causal, or ask for one label (task.answers=labels)."
        )


def redraw_examples(
    programs: Programs, stored: EvaluationSet, device: Any, may_gain_strata: bool = True
) -> EvaluationSet:
    """Draw the examples again, and require them to be the stored ones.

    Training cannot take more strata, since the blocks that are stored would lack them.
    """
    drawn = draw_examples(programs, device)
    if not stored.is_within(drawn) or not (may_gain_strata or drawn.is_within(stored)):
        raise ChangedCodeError(
            f"Task {programs.config.task.name} no longer draws this run's examples, so its code "
            "has changed. Restore it, or train in another folder."
        )
    return drawn


def with_new_strata(programs: Programs, stored: EvaluationSet, device: Any) -> EvaluationSet:
    """A run's examples, with any strata that its task has gained since."""
    if jax.tree.map(np.shape, stored.as_batch()) == jax.tree.map(np.shape, programs.example_shapes):
        return stored
    return redraw_examples(programs, stored, device)
