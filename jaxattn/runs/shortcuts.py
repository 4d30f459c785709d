"""Finding the shortcuts that a member follows, when its task names none."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.analysis.rules import Finder, Match
from jaxattn.analysis.segments import held_segments
from jaxattn.analysis.timeline import Shortcut
from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes.behaviour import TopAnswers
from jaxattn.runs.measure import Subjects
from jaxattn.runs.run_history import Replayer
from jaxattn.runtime.compiling import Compiled
from jaxattn.settings.phases import PhaseRules
from jaxattn.training.programs import Programs
from jaxattn.training.step.batches import TRAIN, example_batch, stream_key

_TRAINING_EXAMPLES = 4096
_NO_RULE = -1


class Found(NamedTuple):
    """A member's shortcuts, and each one's answers to the evaluation examples, by its name."""

    shortcuts: list[Shortcut]
    guesses: dict[str, np.ndarray]


def answers_at(
    subjects: Subjects, device: Any, steps: Sequence[int], exact: bool | None = None
) -> np.ndarray:
    """One member's answers, over step, example and answer position."""
    table = subjects.measure(device, (TopAnswers(),), steps, exact)
    return table.values["top_answer"][:, 0].astype(np.int32)


def find_shortcuts(
    replayer: Replayer, member: int, rules: PhaseRules, device: Any, exact: bool | None = None
) -> Found:
    records = replayer.records
    diverged = replayer.records.diverged_step(member)
    (saved,) = records.steps_by_group(None, [member]).values()
    steps = [step for step in saved if diverged is None or step < diverged]
    if not steps:
        return Found([], {})
    subjects = Subjects.of(replayer, [member], {}, device)
    task = subjects.trained.config.task
    programs = subjects.trained.programs
    if subjects.examples.answer.dtype.kind == "f":
        raise InputError(f"Shortcuts need answers that are classes, and {task.name} has numbers.")
    trained = programs.once("training sample", partial(_training_sample, programs, device))
    finder = Finder(subjects.examples, trained, task.vocabulary, task.outputs)
    answers = answers_at(subjects, device, steps, exact)
    matches = [finder.best(one, rules.heuristic) for one in answers]

    def identity(match: Match) -> tuple:
        is_constant = match.rule.kind == "constant"
        return *match.rule, task.outputs[match.mapping[0]] if is_constant else None

    known = list(dict.fromkeys(map(identity, filter(None, matches))))
    labels = [known.index(identity(match)) if match else _NO_RULE for match in matches]
    segments = held_segments(labels, min(rules.hold, len(steps)), between=_NO_RULE)
    edges = [*(index for _, index in segments), len(steps)]
    ends = [*steps, steps[-1] + 1]
    found = Found([], {})
    for (label, first), stop in zip(segments, edges[1:], strict=True):
        own = [m for m in matches[first:stop] if m and known.index(identity(m)) == label]
        if own:
            typical = sorted(own, key=lambda match: match.agreement)[(len(own) - 1) // 2]
            shortcut = Shortcut(
                **dict(zip(("rule", "position", "part", "answer"), known[label], strict=True)),
                member=member,
                start=ends[first],
                end=ends[stop],
                agreement=typical.agreement,
                agreement_shuffled=typical.shuffled,
                accuracy=finder.accuracy(typical),
            )
            found.shortcuts.append(shortcut)
            found.guesses.setdefault(shortcut.describe(), finder.guesses(typical))
    return found


def _training_sample(programs: Programs, device: Any) -> Example:
    def draw() -> Example:
        return example_batch(programs.config.task, stream_key(TRAIN, 0), _TRAINING_EXAMPLES)

    return jax.device_get(Compiled(draw)(device))
