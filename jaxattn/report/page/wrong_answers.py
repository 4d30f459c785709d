"""The first few evaluation examples that a member gets wrong, with all that it writes."""

from typing import ClassVar

import numpy as np

from jaxattn.probes import Accuracy, Generate
from jaxattn.probes.writing import as_text
from jaxattn.report.page.contents import shortened
from jaxattn.runs.run import Run
from jaxattn.runtime.workers import worker_devices

_MOST_SHOWN = 8
_MOST_CHARACTERS = 4000


class WriteAFew(Generate):
    """Let the model write, in a program that is quick to compile."""

    _is_slight: ClassVar[bool] = True


def wrong_answers(run: Run, members: list[int], step: int) -> dict[int, list[list[str]]]:
    """Return each member's rows: the example, and what it writes. They share their examples."""
    # As training has it, so that its compiled program is used.
    verdicts = run.replay(Accuracy(per_example=True), [step], members).correct.isel(step=0)
    examples = run.member_examples(members[0])
    task = run.member_task(members[0])
    history = run._history()
    device = worker_devices()[0]
    found: dict[int, list[list[str]]] = {}
    for member in members:
        is_wrong = verdicts.sel(member=member).values == 0
        rows = np.argsort(~is_wrong, kind="stable")[:_MOST_SHOWN]
        (weights,) = history.weights({member: [step]}, device)
        group = history.group(member, device)
        results = group.apply([WriteAFew()], weights, examples.as_batch()[rows], device)
        found[member] = []
        for row, written in zip(rows, results.values["written"][0, 0], strict=True):
            if is_wrong[row]:
                texts = examples[row], as_text(task, written)
                found[member].append([shortened(text, _MOST_CHARACTERS) for text in texts])
    return found
