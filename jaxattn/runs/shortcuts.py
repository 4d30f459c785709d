"""Finding the simple rules that members follow, when their task names none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxattn.analysis.rules import Finder, followed_rules
from jaxattn.analysis.timeline import Shortcut
from jaxattn.errors import InputError
from jaxattn.probes.behaviour import TopAnswers
from jaxattn.runs.run_history import RunHistory
from jaxattn.runs.set_results import gathered
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import EvaluationSet
from jaxattn.training.sets.guesses import guesses_of
from jaxattn.training.sets.held_out import training_sample
from jaxattn.training.sets.judged import measure_set

# A shortcut, and the run's own examples with that rule as their one heuristic.
Found = tuple[Shortcut, EvaluationSet]

_MEMBERS_AT_ONCE = 64


def find_shortcuts(
    history: RunHistory, rules: Mapping[int, PhaseRules], device: Any
) -> dict[int, list[Found]]:
    """For some members of one group, from the answers of their weights alone."""
    members = list(rules)
    group = history.group(members[0], device)
    task = group.config.task
    examples = history.records.examples(members[0])
    if examples.answer.dtype.kind == "f":
        raise InputError(f"Shortcuts need answers that are classes, and {task.name} has numbers.")
    batch = examples.as_batch()
    trained = training_sample(group.programs, device)
    finder = Finder(batch, trained, task.vocabulary, task.outputs)

    found: dict[int, list[Found]] = {member: [] for member in members}
    for start in range(0, len(members), _MEMBERS_AT_ONCE):
        some = members[start : start + _MEMBERS_AT_ONCE]
        for member, by_step in _answers(history, some, examples, device).items():
            steps = sorted(by_step)
            answers = np.stack([by_step[step] for step in steps])
            for shortcut, match in followed_rules(finder, answers, steps, member, rules[member]):
                name = shortcut.describe()
                heuristics = {name: guesses_of(partial(finder.answers, match), task, batch)}
                against = replace(examples, name=name, role="rule", heuristics=heuristics)
                found[member].append((shortcut, against))
    return found


def rule_sets(found: Sequence[Found]) -> list[EvaluationSet]:
    """One set for each rule, or for several that are followed at once.

    A rule that is followed twice counts as it was first fitted.
    """
    groups: list[list[Found]] = []
    for shortcut, examples in found:
        # Counts of agreeing tokens cannot say whether two rules agree on the same ones.
        can_join = groups and examples.metric == "accuracy"
        if can_join and _are_at_once(groups[-1][0][0], shortcut):
            groups[-1].append((shortcut, examples))
        else:
            groups.append([(shortcut, examples)])
    by_name: dict[str, EvaluationSet] = {}
    for group in groups:
        heuristics = {one.name: one.heuristics[one.name] for _, one in group}
        name = " or ".join(sorted(heuristics))
        by_name.setdefault(name, replace(group[0][1], name=name, heuristics=heuristics))
    return list(by_name.values())


def _are_at_once(first: Shortcut, second: Shortcut) -> bool:
    shared = min(first.end, second.end) - max(first.start, second.start)
    return 2 * shared > min(first.end - first.start, second.end - second.start)


def _answers(
    history: RunHistory, members: Sequence[int], examples: EvaluationSet, device: Any
) -> dict[int, dict[int, np.ndarray]]:
    """By member and evaluation step, up to any divergence."""
    records = history.records
    number, _ = records.manifest.place(members[0])
    diverged = records.diverged_steps(number)
    wanted = {}
    for member, steps in history.select(None, members).items():
        wanted[member] = [step for step in steps if step < diverged.get(member, np.inf)]

    group = history.group(members[0], device)
    answers: dict[int, dict[int, np.ndarray]] = {}
    for snapshots in gathered(history.weights(wanted, device)):
        rows = measure_set(group, examples, snapshots, device, [TopAnswers()])
        for row, member in enumerate(snapshots.members.tolist()):
            said = rows.values["top_answer"][row, 0].astype(np.int32)
            answers.setdefault(member, {})[int(rows.steps[row])] = said
    return answers
