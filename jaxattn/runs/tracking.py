"""Members' timelines, from their recorded evaluations: phases, pure heads and learnt strata."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxattn.analysis.criteria import criterion_of
from jaxattn.analysis.heads import last_scores, pure_heads
from jaxattn.analysis.interventions import interventions_of
from jaxattn.analysis.last_results import last_results
from jaxattn.analysis.levels import hard_by_level, learnt_at
from jaxattn.analysis.phases import Judge, Verdict, find_phases, steps_to_measure
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import MismatchError
from jaxattn.probes.behaviour import TopAnswers, conflict_sets
from jaxattn.runs.measure import Subjects
from jaxattn.runs.scattered import measure_scattered
from jaxattn.runs.shortcuts import Found, find_shortcuts
from jaxattn.runtime.workers import in_parallel
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import COPY_DISTANCE

if TYPE_CHECKING:
    from jaxattn.probes import Probe
    from jaxattn.runs.records import Records
    from jaxattn.runs.run_history import Replayer
    from jaxattn.store import EvaluationSet, Table


def track(
    records: Records,
    rules: Mapping[int, PhaseRules],
    replayer: Replayer | None,
    on_timeline: Callable[[Timeline], None],
    stop: threading.Event | None = None,
) -> None:
    """Hand `on_timeline` the timeline of each member in `rules`, from any thread.

    Boundaries are located to the step wherever the replayer can build the member. Once `stop` is
    set, the remaining members are left out.
    """

    def track_group(members: list[int], device: Any) -> None:
        usable = replayer if replayer and replayer.can_build(members[0]) else None
        own = {member: rules[member] for member in members}
        for timeline in _timelines(records, own, usable, device, stop or threading.Event()):
            on_timeline(timeline)

    groups = ([one for one in group.members if one in rules] for group in records.manifest.groups)
    in_parallel(track_group, list(filter(None, groups)))


def _timelines(
    records: Records,
    rules: Mapping[int, PhaseRules],
    replayer: Replayer | None,
    device: Any,
    stop: threading.Event,
) -> Iterator[Timeline]:
    """Of some members of one group, whose records are read once for them all."""
    if stop.is_set():
        return
    members = list(rules)
    group, _ = records.manifest.place(members[0])
    evaluations = records.evaluations(group)
    if not len(evaluations.steps):
        for member in members:
            yield Timeline(**_heading(records, member, rules[member]), outcome="pending")
        return

    log = records.log(group)
    examples = records.examples(members[0])
    courses = {}
    for member in members:
        if stop.is_set():
            return
        _, lane = records.manifest.place(member)
        diverged = log.steps[~log.values["finite"][:, lane]]
        courses[lane] = _Course(
            member=member,
            rules=rules[member],
            evaluations=evaluations.select(members=slice(lane, lane + 1)),
            examples=examples,
            diverged_step=int(diverged[0]) if len(diverged) else None,
            adopted=_adopted(replayer, member, rules[member], device),
        )
    is_located = False
    if replayer:
        subjects = Subjects.of(replayer, members[:1], {}, device)
        is_located = _locate(courses, subjects, device, stop)
    for course in courses.values():
        if stop.is_set():
            return
        yield course.timeline(records, is_located)


class _Course:
    """One member's evaluations, how they are judged, and its verdicts at and `between` them."""

    def __init__(
        self,
        member: int,
        rules: PhaseRules,
        evaluations: Table,
        examples: EvaluationSet,
        diverged_step: int | None,
        adopted: Found,
    ) -> None:
        self.member = member
        self.adopted = adopted
        self.diverged_step = diverged_step
        self.last_step = int(evaluations.steps[-1])
        self.end = self.last_step + 1 if diverged_step is None else diverged_step
        self.evaluations = evaluations.select(slice(np.searchsorted(evaluations.steps, self.end)))
        self.examples = replace(examples, heuristics=examples.heuristics | adopted.guesses)

        criterion = criterion_of(rules, examples, evaluations.values)
        self.hard, conflicts = conflict_sets(self.examples.as_batch())
        self.hard_by_level = (
            {} if criterion else hard_by_level(self.examples, evaluations, rules.by)
        )
        deciding = [level for level in self.hard_by_level.values() if level.any()]
        heuristics = [*sorted(examples.heuristics), *adopted.guesses]
        self.judge = Judge(
            rules=rules,
            chance=examples.chance,
            hard=np.stack(deciding or [self.hard]),
            conflicts={name: np.asarray(conflicts[name]) for name in heuristics},
            criterion=criterion,
        )
        # The evaluations do not say whether the member follows an adopted shortcut.
        self.recorded = {
            int(step): _verdict(self.evaluations, row)
            for row, step in enumerate(self.evaluations.steps)
        }
        self._lacks_adopted = set(self.recorded) if adopted.guesses else set()
        self.between: dict[int, Verdict] = {}
        self.copy_distance = 0.0

    def wanted_steps(self) -> set[int]:
        return set(self._lacks_adopted) or steps_to_measure(self.judge, self.recorded, self.between)

    def add(self, measured: Table, row: int) -> None:
        """Take in what was measured at one of the wanted steps."""
        step = int(measured.steps[row])
        verdicts = self.recorded if step in self.recorded else self.between
        verdict = verdicts.get(step) or _verdict(measured, row)
        if self.adopted.guesses:
            guesses = np.stack(list(self.adopted.guesses.values()))
            said = measured.values["top_answer"][row, 0]
            agrees = ((guesses == said) | ~self.examples.mask).all(axis=-1)
            verdict = verdict._replace(agrees=np.vstack([verdict.agrees, agrees]))
            self._lacks_adopted.discard(step)
        verdicts[step] = verdict
        self.copy_distance = max(self.copy_distance, measured.values[COPY_DISTANCE][row].item())

    def timeline(self, records: Records, is_located: bool) -> Timeline:
        rules = self.judge.rules
        criterion = self.judge.criterion
        evaluations = self.evaluations
        examples = self.examples
        has_diverged = self.diverged_step is not None
        between = self.between if is_located else None
        phases = find_phases(self.judge, self.recorded, self.end, between)
        outcome = "diverged" if has_diverged else phases[-1].name
        transition = phases[-1].start if outcome == "systematic" else None
        left = [] if phases and phases[-1].name == "heuristic" else phases  # Still on it: censored.
        return Timeline(
            **_heading(records, self.member, rules),
            outcome=outcome,
            phases=phases,
            transition_step=transition,
            heuristic_end=max((p.end for p in left if p.name == "heuristic"), default=None),
            diverged_step=self.diverged_step,
            last_step=self.last_step,
            finished=self.last_step == records.manifest.members[self.member].last_step,
            located=is_located,
            copy_distance=self.copy_distance if is_located else 0.0,
            pure_heads=list(pure_heads(evaluations, rules, self.end, transition)),
            last_scores=list(last_scores(evaluations)),
            learnt={name: learnt_at(evaluations, name, rules) for name in examples.strata},
            learnt_hard={
                name: learnt_at(evaluations, name, rules, examples) for name in examples.strata
            },
            hard_examples=int(self.hard.sum()),
            hard_examples_by_level={k: int(one.sum()) for k, one in self.hard_by_level.items()},
            criterion=criterion.description if criterion else None,
            last_results={} if has_diverged else last_results(evaluations, examples),
            shortcuts=self.adopted.shortcuts,
            data=examples.describe_data(),
        )


def _locate(
    courses: Mapping[int, _Course], subjects: Subjects, device: Any, stop: threading.Event
) -> bool:
    """Measure, for all lanes at once, the steps around their boundaries. False if they are lost."""
    group = subjects.trained
    # The programs of training, so that their compilation and their very bits are reused.
    probes: tuple[Probe, ...] = group.programs.recorded_probes
    if not any(course.judge.criterion for course in courses.values()):
        probes = probes[:1]
    if any(course.adopted.guesses for course in courses.values()):
        probes += (TopAnswers(),)

    while True:
        wanted = {lane: course.wanted_steps() for lane, course in courses.items()}
        courses = {lane: course for lane, course in courses.items() if wanted[lane]}
        if not courses:
            return True
        try:
            for lanes, measured in measure_scattered(
                group, device, probes, wanted, subjects.examples
            ):
                if stop.is_set():
                    return False
                for row, lane in enumerate(lanes):
                    courses[lane].add(measured, row)
        except MismatchError:  # Steps between evaluations were not stored, and drift here.
            return False


def _heading(records: Records, member: int, rules: PhaseRules) -> dict[str, Any]:
    """What a timeline says before any step is judged."""
    train = records.manifest.members[member].settings["train"]
    return {
        "member": member,
        "settings": records.manifest.swept(member),
        "rules": rules,
        "interventions": interventions_of(train, records.manifest.first_step),
    }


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


def _verdict(table: Table, row: int) -> Verdict:
    results = {name: values[row, 0] for name, values in table.values.items()}
    correct = results["correct"]
    agrees = results.get("agrees", np.zeros((0, len(correct)), bool))
    return Verdict(correct, agrees, results)
