"""Finding members' timelines, and measuring the steps around each boundary to locate it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxattn.analysis.datasets import from_table
from jaxattn.analysis.evidence import Evidence
from jaxattn.analysis.interventions import interventions_of
from jaxattn.analysis.outcome import with_findings
from jaxattn.analysis.phases import PhaseFinder
from jaxattn.analysis.timeline import Phase, Shortcut, Timeline
from jaxattn.errors import MismatchError
from jaxattn.runs.records import Records
from jaxattn.runs.run_history import RunHistory
from jaxattn.runs.set_results import gathered, measure_sets, sets_of
from jaxattn.runs.shortcuts import Found, find_shortcuts, rule_sets
from jaxattn.runtime.workers import in_parallel
from jaxattn.settings.phases import AUTO, PhaseRules
from jaxattn.store import EvaluationSet, Table
from jaxattn.store.evaluation_sets import HELD_OUT
from jaxattn.training.sets.judged import measure_set, probes_for

# The rows of each member on each set, by the member and the set's name.
Rows = dict[tuple[int, str], Table]


def track(
    records: Records,
    rules: Mapping[int, PhaseRules],
    history: RunHistory | None,
    located: Collection[int],
    on_timeline: Callable[[Timeline], None],
    stop: threading.Event | None = None,
) -> None:
    """Hand `on_timeline` the timeline of each member in `rules`, from any thread.

    Wherever the history can build a member, what training did not record is measured, and if the
    member is among the `located`, so are the steps around its boundaries. Once `stop` is set, the
    remaining members are left out.
    """
    stop = stop or threading.Event()

    def track_group(members: list[int], device: Any) -> None:
        if stop.is_set():
            return
        usable = history if history and history.can_build(members[0]) else None
        own = {member: rules[member] for member in members}
        for timeline in _timelines(records, own, usable, members[0] in located, device, stop):
            on_timeline(timeline)

    in_parallel(track_group, list(records.by_group(list(rules)).values()))


def _timelines(
    records: Records,
    rules: Mapping[int, PhaseRules],
    history: RunHistory | None,
    locate: bool,
    device: Any,
    stop: threading.Event,
) -> Iterator[Timeline]:
    """Of some members of one group, whose records are read once for them all."""
    members = list(rules)
    number, _ = records.manifest.place(members[0])
    everyone = records.manifest.groups[number].members
    evaluations = records.evaluations(number)
    steps = evaluations.steps.tolist()
    if not steps:
        yield from (_heading(records, member, rules[member]) for member in members)
        return
    sets, tables, untested = _sets_and_results(records, history, number, evaluations, device)
    shared = {name: from_table(table, everyone) for name, table in tables.items()}
    recorded = from_table(evaluations, everyone)
    diverged = records.diverged_steps(number)
    ends = {member: diverged.get(member, steps[-1] + 1) for member in members}
    found, rule_rows = _adopted(history, rules, sets[0], steps, device)

    def of_member(results: xr.Dataset, member: int) -> xr.Dataset:
        return results.sel(member=member, step=slice(ends[member] - 1), drop=True)

    finders = {}
    evidence_under: dict[PhaseRules, Evidence] = {}  # Its tests are worked out once.
    for member in members:
        if stop.is_set():
            return
        results = {name: of_member(one, member) for name, one in shared.items()}
        against = rule_sets(found.get(member, ()))
        for examples in against:
            rows = rule_rows[member, examples.name]
            results[examples.name] = of_member(from_table(rows.in_order(), [member]), member)
        evidence = Evidence(rules[member], [*sets, *against], untested)
        if member not in found and _had_found_rules(records, member, rules[member]):
            evidence = replace(evidence, untested=[*untested, "the rules that it followed"])
        elif not against:
            evidence = evidence_under.setdefault(rules[member], evidence)
        earlier = _earlier_phases(records, member, rules[member])
        finders[member] = PhaseFinder(evidence, results, earlier)

    distances = _locate(history, finders, device, stop) if history and locate else None
    for member in members:
        if stop.is_set():
            return
        progress = {
            "diverged_step": diverged.get(member),
            "last_step": steps[-1],
            "finished": steps[-1] == records.manifest.members[member].last_step,
            "located": distances is not None,
            "copy_distance": distances[member] if distances else 0.0,
            "shortcuts": [shortcut for shortcut, _ in found.get(member, ())],
        }
        heading = _heading(records, member, rules[member]).model_copy(update=progress)
        own = of_member(recorded, member)
        yield _with_resolution(with_findings(heading, finders[member], own, ends[member]), steps)


def _with_resolution(timeline: Timeline, evaluated: Sequence[int]) -> Timeline:
    earlier = [step for step in evaluated if step < (timeline.transition_step or 0)]
    if timeline.located or not earlier:
        return timeline
    return timeline.model_copy(update={"resolution": (timeline.transition_step or 0) - earlier[-1]})


def _sets_and_results(
    records: Records, history: RunHistory | None, number: int, evaluations: Table, device: Any
) -> tuple[list[EvaluationSet], dict[str, Table], list[str]]:
    """A group's sets that have results, those results by name, and what could not be tested."""
    members = records.manifest.groups[number].members
    own = records.examples(members[0])
    sets = sets_of(records, history, members[0], device)
    untested = []
    if sets is None:
        sets = [own]
        if records.manifest.members[members[0]].fits_shallow and not own.shallow:
            untested.append("the examples that a shallow model gets wrong")

    tables = records.set_results(number, sets, evaluations)
    missing = [examples for examples in sets if examples.name not in tables]
    if missing and history:
        with suppress(MismatchError):  # Their steps are not stored, and drift here.
            measured = measure_sets(history, members, missing, evaluations.steps.tolist(), device)
            tables |= {examples.name: measured[examples.key] for examples in missing}

    for examples in sets[1:]:
        if examples.name not in tables and examples.role != "hard":
            untested.append(f"the set {examples.name}")
    if HELD_OUT not in tables:
        if records.manifest.members[members[0]].is_helped:
            untested.append("its examples without steering")
        elif sets[0].key != own.key:
            untested.append("the examples that a shallow model gets wrong")
        return [own], {HELD_OUT: evaluations}, untested
    return [examples for examples in sets if examples.name in tables], tables, untested


def _adopted(
    history: RunHistory | None,
    rules: Mapping[int, PhaseRules],
    held_out: EvaluationSet,
    steps: Sequence[int],
    device: Any,
) -> tuple[dict[int, list[Found]], Rows]:
    """The rules that count as heuristics for each member, and its results against them."""
    adopting = {}
    for member, own in rules.items():
        is_usual = bool(held_out.shallow) and held_out.metric.endswith("accuracy")
        if is_usual if own.adopt_shortcuts == AUTO else own.adopt_shortcuts:
            adopting[member] = own
    if not adopting or history is None:
        return {}, {}

    def counts(shortcut: Shortcut, own: PhaseRules) -> bool:
        """By default, a rule must beat guessing where it was learnt."""
        if own.adopt_shortcuts != AUTO:
            return True
        guessing = held_out.chance
        if held_out.has_sequences:  # A rule's accuracy is by token.
            guessing = np.bincount(held_out.answer[held_out.mask]).max() / held_out.mask.sum()
        return shortcut.training_accuracy > guessing + own.chance_margin

    try:
        found = find_shortcuts(history, adopting, device)
        for member, pairs in found.items():
            found[member] = [pair for pair in pairs if counts(pair[0], rules[member])]
        sets = {member: rule_sets(pairs) for member, pairs in found.items() if pairs}
        rows, _ = _measure(history, dict.fromkeys(sets, steps), sets, False, device)
    except MismatchError:
        return {}, {}
    return found, rows


def _had_found_rules(records: Records, member: int, rules: PhaseRules) -> bool:
    """Without the model they cannot be tried again, and ignoring them could flatter it."""
    stored = records.stored_timeline(member)
    return bool(rules.adopt_shortcuts and stored and stored.shortcuts)


def _locate(
    history: RunHistory, finders: Mapping[int, PhaseFinder], device: Any, stop: threading.Event
) -> dict[int, float] | None:
    """Measure the steps around all members' boundaries at once.

    Returns:
        How far each member's furthest copy of a step was, or None if the steps are lost.
    """
    distances = dict.fromkeys(finders, 0.0)
    sets = {member: finder.evidence.sets for member, finder in finders.items()}
    in_full = any(finder.criterion for finder in finders.values())
    unsettled = list(finders)
    while not stop.is_set():
        wanted = {member: sorted(finders[member].wanted_steps()) for member in unsettled}
        unsettled = [member for member in unsettled if wanted[member]]
        if not unsettled:
            return distances
        try:
            rows, furthest = _measure(history, wanted, sets, in_full, device)
        except MismatchError:  # Steps between evaluations were not stored, and drift here.
            return None
        for member in unsettled:
            results = {}
            for examples in sets[member]:
                one = from_table(rows[member, examples.name], [member])
                results[examples.name] = one.isel(member=0, drop=True)
            finders[member].add(results)
            distances[member] = max(distances[member], furthest[member])
    return None


def _measure(
    history: RunHistory,
    wanted: Mapping[int, Sequence[int]],
    sets: Mapping[int, Sequence[EvaluationSet]],
    in_full: bool,
    device: Any,
) -> tuple[Rows, dict[int, float]]:
    """Each member on its own sets at its own steps, from one reading of the group's weights.

    Unless it is `in_full`, probes that no labeller needs by default are left out.
    """
    if not wanted:
        return {}, {}
    group = history.group(next(iter(wanted)), device)
    takers: dict[EvaluationSet, list[int]] = defaultdict(list)
    for member in wanted:
        for examples in sets[member]:
            takers[examples].append(member)

    parts = defaultdict(list)
    distances: dict[int, float] = defaultdict(float)
    for snapshots in gathered(history.weights(wanted, device)):
        for member, distance in zip(snapshots.members.tolist(), snapshots.distances, strict=True):
            distances[member] = max(distances[member], float(distance))
        for examples, members in takers.items():
            is_taken = np.isin(snapshots.members, members)
            if not is_taken.any():
                continue
            taken = snapshots if is_taken.all() else jax.tree.map(itemgetter(is_taken), snapshots)
            probes = probes_for(group.programs, examples, in_full)
            table = measure_set(group, examples, taken, device, probes)
            for member in np.unique(taken.members).tolist():
                parts[member, examples.name].append(table.select(taken.members == member))
    return {key: Table.join(tables) for key, tables in parts.items()}, distances


def _heading(records: Records, member: int, rules: PhaseRules) -> Timeline:
    """What a timeline says before any step is judged."""
    record = records.manifest.members[member]
    return Timeline(
        member=member,
        settings=records.manifest.swept(member),
        outcome="pending",
        first_step=record.first_step,
        rules=rules,
        interventions=interventions_of(record.settings, record.first_step),
    )


def _earlier_phases(records: Records, member: int, rules: PhaseRules) -> list[Phase]:
    """A fork inherits its parent's, as long as it is judged by the same rules."""
    origin = records.manifest.members[member].origin
    if origin is None or origin.rules != rules.to_dict():
        return []
    return [Phase(**phase) for phase in origin.phases]
