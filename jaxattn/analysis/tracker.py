"""A member's timeline, from its recorded evaluations: phases, pure heads and learnt strata."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxattn.analysis.criteria import criterion_of
from jaxattn.analysis.heads import last_scores, pure_heads
from jaxattn.analysis.interventions import interventions_of
from jaxattn.analysis.levels import hard_by_level, learnt_at
from jaxattn.analysis.measuring import Subjects
from jaxattn.analysis.phases import Judge, Verdict, find_phases
from jaxattn.analysis.recorded import last_results
from jaxattn.analysis.shortcuts import Found, answers_at, find_shortcuts
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import MismatchError
from jaxattn.probes.behaviour import conflict_sets
from jaxattn.settings.phases import PhaseRules

if TYPE_CHECKING:
    from jaxattn.analysis.records import Records
    from jaxattn.analysis.replay import Replayer
    from jaxattn.store import Table


def track(
    records: Records, member: int, rules: PhaseRules, replayer: Replayer | None, device: Any
) -> Timeline:
    """Find a member's timeline. With a replayer, its boundaries are located to the step."""
    group, lane = records.manifest.place(member)
    evaluations = records.evaluations(group).select(members=[lane])
    train = records.manifest.members[member].settings["train"]
    known: dict[str, Any] = {
        "member": member,
        "settings": records.manifest.swept(member),
        "rules": rules,
        "interventions": interventions_of(train, records.manifest.first_step),
    }
    if not len(evaluations.steps):
        return Timeline(**known, outcome="pending")

    last_step, examples = int(evaluations.steps[-1]), records.examples(member)
    criterion = criterion_of(rules, examples, evaluations.values)
    diverged_step = records.diverged_step(member)
    end = last_step + 1 if diverged_step is None else diverged_step
    evaluations = evaluations.select(evaluations.steps < end)
    subjects = Subjects.of(replayer, [member], {}, device) if replayer else None
    adopted = _adopted(replayer, member, rules, device)
    named = sorted(examples.heuristics)
    examples = replace(examples, heuristics=examples.heuristics | adopted.guesses)

    def verdicts(table: "Table") -> dict[int, Verdict]:
        found = _verdicts(table)
        if subjects and adopted.guesses:
            guesses = np.stack(list(adopted.guesses.values()))
            for step, said in zip(found, answers_at(subjects, device, list(found)), strict=True):
                agrees = ((guesses == said) | ~examples.mask).all(axis=-1)
                found[step] = found[step]._replace(agrees=np.vstack([found[step].agrees, agrees]))
        return found

    def evaluate(steps: list[int]) -> dict[int, Verdict]:
        assert subjects
        # The programs of training, so that their compilation and their very bits are reused.
        accuracy, *others = subjects.trained.family.recorded_probes
        probes = (accuracy, *others) if criterion else (accuracy,)
        return verdicts(subjects.measure(device, probes, steps, exact=True))

    hard, conflicts = conflict_sets(examples.as_batch())
    by_level = {} if criterion else hard_by_level(examples, evaluations, rules.by)
    deciding = [level for level in by_level.values() if level.any()] or [np.asarray(hard)]
    sets = {name: np.asarray(conflicts[name]) for name in (*named, *adopted.guesses)}
    judge = Judge(rules, examples.chance, np.stack(deciding), sets, criterion)
    recorded, located = verdicts(evaluations), replayer is not None
    try:
        phases = find_phases(judge, recorded, end, evaluate if located else None)
    except MismatchError:  # The steps between evaluations were not stored, and differ here.
        phases, located = find_phases(judge, recorded, end, None), False

    outcome = phases[-1].name if diverged_step is None else "diverged"
    transition = phases[-1].start if outcome == "systematic" else None
    left = [] if phases and phases[-1].name == "heuristic" else phases  # Still on it: censored.
    return Timeline(
        **known,
        outcome=outcome,
        phases=phases,
        transition_step=transition,
        heuristic_end=max((p.end for p in left if p.name == "heuristic"), default=None),
        diverged_step=diverged_step,
        last_step=last_step,
        finished=last_step == records.manifest.members[member].last_step,
        located=located,
        pure_heads=list(pure_heads(evaluations, rules, end, transition)),
        last_scores=list(last_scores(evaluations)),
        learnt={name: learnt_at(evaluations, name, rules) for name in examples.strata},
        learnt_hard={
            name: learnt_at(evaluations, name, rules, examples) for name in examples.strata
        },
        hard_examples=int(hard.sum()),
        hard_examples_by_level={level: int(one.sum()) for level, one in by_level.items()},
        criterion=criterion.description if criterion else None,
        last_results={} if diverged_step is not None else last_results(evaluations, examples),
        shortcuts=adopted.shortcuts,
        data=examples.describe_data(),
    )


def _adopted(replayer: Replayer | None, member: int, rules: PhaseRules, device: Any) -> Found:
    if rules.adopt_shortcuts and replayer is None:
        warnings.warn(
            "No shortcuts were adopted, since finding them runs the model. Let phases be located, "
            "and trust the run's code if it has any.",
            stacklevel=1,
        )
    if rules.adopt_shortcuts and replayer:
        return find_shortcuts(replayer, member, rules, device)
    return Found([], {})


def _verdicts(table: "Table") -> dict[int, Verdict]:
    correct = table.values["correct"][:, 0]
    none = np.zeros((len(correct), 1, 0, correct.shape[1]), bool)
    results = ({k: v[row, 0] for k, v in table.values.items()} for row in range(len(correct)))
    verdicts = map(Verdict, correct, table.values.get("agrees", none)[:, 0], results)
    return dict(zip(table.steps.tolist(), verdicts, strict=True))
