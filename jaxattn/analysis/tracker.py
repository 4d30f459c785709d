"""A member's timeline, from its recorded evaluations: phases, pure heads and learnt strata."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxattn.analysis.caveats import has_false_outcome
from jaxattn.analysis.heads import last_scores, pure_heads
from jaxattn.analysis.measuring import Subjects
from jaxattn.analysis.phases import Judge, Verdict, find_phases
from jaxattn.analysis.records import Records, shares_within
from jaxattn.analysis.replay import Replayer
from jaxattn.analysis.segments import held_segments
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError, MismatchError, suggest
from jaxattn.probes.behaviour import conflict_sets
from jaxattn.settings.phases import PhaseRules
from jaxattn.training.workers import in_parallel

if TYPE_CHECKING:
    from jaxattn.store import EvaluationSet, Table
    from jaxattn.training.progress import Reporter


def store_timelines(
    replayer: Replayer, members: Sequence[int], stop: threading.Event, reporter: "Reporter"
) -> None:
    """Track and store the timeline of each of these members that lacks a sound one."""
    records = replayer.records
    stored = {member: records.stored_timeline(member) for member in members}
    missing = [m for m, got in stored.items() if not got or has_false_outcome(records, got)]

    def locate(member: int, device: Any) -> None:
        if not stop.is_set():
            records.store_timeline(track(records, member, records.rules(member), replayer, device))
            advance(1)

    with reporter.bar("Locating phases", 0 if stop.is_set() else len(missing)) as advance:
        in_parallel(locate, missing)


def track(
    records: Records, member: int, rules: PhaseRules, replayer: Replayer | None, device: Any
) -> Timeline:
    """Find a member's timeline. With a replayer, its boundaries are located to the step."""
    group, lane = records.manifest.place(member)
    evaluations = records.evaluations(group).select(members=[lane])
    known: dict[str, Any] = {
        "member": member,
        "settings": records.manifest.swept(member),
        "rules": rules,
    }
    if not len(evaluations.steps):
        return Timeline(**known, outcome="pending")

    subjects = Subjects.of(replayer, [member], {}, device) if replayer else None

    def evaluate(steps: list[int]) -> dict[int, Verdict]:
        assert subjects
        # The probes of training, so that its compilation and its very bits are reused.
        probes = subjects.trained.family.recorded_probes
        return _verdicts(subjects.measure(device, probes, steps, exact=True))

    last_step, examples = int(evaluations.steps[-1]), records.examples(member)
    diverged_step = records.diverged_step(member)
    end = last_step + 1 if diverged_step is None else diverged_step
    evaluations = evaluations.select(evaluations.steps < end)
    hard, conflicts = conflict_sets(examples.as_batch())
    by_level = _hard_by_level(examples, evaluations, rules.by)
    deciding = [level for level in by_level.values() if level.any()] or [np.asarray(hard)]
    sets = {name: np.asarray(conflicts[name]) for name in sorted(conflicts)}
    judge = Judge(rules, examples.chance, np.stack(deciding), sets)
    recorded, located = _verdicts(evaluations), replayer is not None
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
        learnt={name: _learnt(evaluations, name, rules) for name in examples.strata},
        learnt_hard={name: _learnt(evaluations, name, rules, examples) for name in examples.strata},
        hard_examples=int(hard.sum()),
        hard_examples_by_level={level: int(one.sum()) for level, one in by_level.items()},
    )


def _hard_by_level(
    examples: "EvaluationSet", evaluations: "Table", stratum: str | None
) -> dict[int, np.ndarray]:
    if stratum is None:
        return {}
    if stratum not in examples.strata:
        raise InputError(
            f"by: these examples have no stratum '{stratum}'. "
            f"{suggest(stratum, [*examples.strata, 'null'])}"
        )
    ((_, levels),) = evaluations.axes[f"accuracy_by_{stratum}"]
    return dict(zip(levels, examples.hard_by_level(stratum, levels), strict=True))


def _verdicts(table: "Table") -> dict[int, Verdict]:
    correct = table.values["correct"][:, 0]
    none = np.zeros((len(correct), 1, 0, correct.shape[1]), bool)
    verdicts = map(Verdict, correct, table.values.get("agrees", none)[:, 0])
    return dict(zip(table.steps.tolist(), verdicts, strict=True))


def _learnt(
    evaluations: "Table", stratum: str, rules: PhaseRules, hard_of: "EvaluationSet | None" = None
) -> dict[int, int | None]:
    """When each level is learnt: on all its examples, or on the hard ones of a set."""
    name = f"accuracy_by_{stratum}"
    ((_, levels),), accuracies = evaluations.axes[name], evaluations.values[name]
    if hard_of is not None:
        sets = hard_of.hard_by_level(stratum, levels)
        accuracies = shares_within(evaluations.values["correct"], sets)
    learnt: dict[int, int | None] = dict.fromkeys(levels)
    for level, accuracy in zip(levels, accuracies[:, 0].T, strict=True):
        labels = (accuracy >= rules.systematic).tolist()
        for is_learnt, index in held_segments(labels, rules.hold, between=False)[-1:]:
            learnt[level] = int(evaluations.steps[index]) if is_learnt else None
    return learnt
