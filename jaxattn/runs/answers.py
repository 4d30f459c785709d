"""A run's answers as text: to a typed input, and to its evaluation examples."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxattn.examples import ABSTAIN
from jaxattn.probes import Accuracy, Generate
from jaxattn.probes.writing import as_text
from jaxattn.tasks.finite import FiniteTask

if TYPE_CHECKING:
    from jaxattn.runs.run import Run


def typed_answers(
    run: "Run",
    text: str,
    steps: Iterable[int] | None,
    members: Iterable[int] | None,
    exact: bool | None,
) -> pd.DataFrame:
    """A row for each member and step: what it has `written`, and its `probability` of that."""
    results = run.replay(Generate(text=text), steps, members, exact=exact)
    rows = []
    for member in results.member.values.tolist():
        task = run.member_task(member)
        own = results.sel(member=member)
        each = zip(own.step.values, own.written.values, own.written_probability.values, strict=True)
        for step, written, probability in each:
            rows.append((member, step, as_text(task, written), probability))
    return pd.DataFrame(rows, columns=["member", "step", "written", "probability"])


def right_answer(run: "Run", text: str, member: int) -> str | None:
    """The answer to a typed input, if the task can work it out."""
    task = run.member_task(member)
    outputs = np.ravel(task.parse(text).answer).tolist()
    return None if ABSTAIN in outputs else task.describe_answer(outputs)


def evaluation_answers(run: "Run", step: int, member: int, exact: bool | None) -> pd.DataFrame:
    probes = [Generate(), Accuracy(per_example=True, brief=True)]
    results = run.replay(probes, [step], [member], exact=exact).isel(member=0, step=0)
    task = run.member_task(member)
    examples = run.member_examples(member)
    table = pd.DataFrame(
        {
            "example": list(examples),
            "written": [as_text(task, written) for written in results.written.values],
            "probability": results.written_probability.values,
            "correct": results.correct.values == 1,
        }
    )
    columns: dict = dict(examples.strata)
    if isinstance(task, FiniteTask):
        seed = run.member_settings(member)["evaluate"]["seed"]
        places = task.places(len(examples), held_out=True, seed=seed)
        for name, cells in task.columns_of(places, held_out=True).items():
            if name not in examples.strata or name in examples.level_names:
                columns[name] = cells
    for name, cells in columns.items():
        table[f"{name}_in_file" if name in table else name] = cells
    return table
