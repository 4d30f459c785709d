"""The first few evaluation examples that a member gets wrong, with all that it writes."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes import Labelled, Probe
from jaxattn.probes.behaviour import answer_logits, gives_answer
from jaxattn.probes.contract import Measurements
from jaxattn.probes.writing import as_text, write
from jaxattn.report.page.contents import shortened
from jaxattn.store import EvaluationSet
from jaxattn.tasks import Task
from jaxattn.tasks.feeding import fed_parts

_MOST_SHOWN = 8
_MOST_CHARACTERS = 4000


class WrongAnswers(Probe):
    """Find wrong answers in one pass, and let the model write only those."""

    _is_slight: ClassVar[bool] = True

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def is_right(batch: Example) -> jnp.ndarray:
            return gives_answer(task, answer_logits(model, batch), batch.answer, batch)

        correct = examples.in_batches(is_right)
        rows = jnp.argsort(correct, stable=True)[:_MOST_SHOWN]
        written, _ = write(model, task, examples[rows], fed_parts(task, examples))
        return {
            "wrong_example": Labelled(jnp.where(correct[rows], -1, rows), ["shown"]),
            "written": Labelled(written, ["shown", "place"]),
        }


def described(results: xr.Dataset, examples: EvaluationSet, task: Task) -> list[list[str]]:
    """Return one member's results at one step as rows: the example, and what it writes."""
    rows = []
    for example, written in zip(results.wrong_example.values, results.written.values, strict=True):
        if np.isfinite(example) and example >= 0:
            texts = examples[int(example)], as_text(task, written)
            rows.append([shortened(text, _MOST_CHARACTERS) for text in texts])
    return rows
