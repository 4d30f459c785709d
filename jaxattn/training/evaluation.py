"""Drawing a family's evaluation set, and comparing it with the one that a run stored."""

from typing import Any

import jax
import numpy as np

from jaxattn.errors import ChangedCodeError
from jaxattn.store import EvaluationSet
from jaxattn.tasks.checks import check_examples
from jaxattn.training.batches import evaluation_batch
from jaxattn.training.compiling import Compiled
from jaxattn.training.family import Family


def draw_examples(family: Family, device: Any) -> EvaluationSet:
    def draw() -> EvaluationSet:
        task = family.config.task
        batch = jax.device_get(Compiled(lambda: evaluation_batch(family.config))(device))
        check_examples(task, batch)
        text = [task.describe(batch[index]) for index in range(len(batch))]
        guessing = np.mean(float(len(task.outputs)) ** -batch.mask.sum(axis=1))
        chance = guessing if task.chance is None else task.chance
        return EvaluationSet(text, float(chance), **vars(batch))

    return family.once("evaluation set", draw)


def redraw_examples(
    family: Family, stored: EvaluationSet, device: Any, may_gain_strata: bool = True
) -> EvaluationSet:
    """Draw the examples again, and require them to be the stored ones.

    Training cannot take more strata, since the blocks that are stored would lack them.
    """
    drawn = draw_examples(family, device)
    if not stored.is_within(drawn) or not (may_gain_strata or drawn.is_within(stored)):
        raise ChangedCodeError(
            f"Task {family.config.task.name} no longer draws this run's examples, so its code "
            "has changed. Restore it, or train in another folder."
        )
    return drawn


def with_new_strata(family: Family, stored: EvaluationSet, device: Any) -> EvaluationSet:
    """A run's examples, with any strata that its task has gained since."""
    old, new = (jax.tree.map(np.shape, one) for one in (stored.as_batch(), family.example_shapes))
    return stored if old == new else redraw_examples(family, stored, device)
