"""Finding members' timelines, and measuring the steps around each boundary to locate it."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxattn.analysis.datasets import from_table
from jaxattn.analysis.interventions import interventions_of
from jaxattn.analysis.labellers import labeller_for
from jaxattn.analysis.outcome import with_findings
from jaxattn.analysis.phases import PhaseFinder
from jaxattn.analysis.timeline import Shortcut, Timeline
from jaxattn.errors import MismatchError
from jaxattn.heuristics import at_every_answer
from jaxattn.probes import Probe
from jaxattn.probes.behaviour import TopAnswers
from jaxattn.runs.records import Records
from jaxattn.runs.run_history import RunHistory
from jaxattn.runs.shortcuts import find_shortcuts, top_answers
from jaxattn.runtime.workers import in_parallel
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import COPY_DISTANCE, EvaluationSet, Table
from jaxattn.training.snapshots import Snapshots

_GATHERED_BYTES = 32 * 2**20  # Enough to fill many calls of a probe, and little to hold.


def track(
    records: Records,
    rules: Mapping[int, PhaseRules],
    history: RunHistory | None,
    on_timeline: Callable[[Timeline], None],
    stop: threading.Event | None = None,
) -> None:
    """Hand `on_timeline` the timeline of each member in `rules`, from any thread.

    Boundaries are located to the step wherever the history can build the member. Once `stop` is
    set, the remaining members are left out.
    """

    def track_group(members: list[int], device: Any) -> None:
        usable = history if history and history.can_build(members[0]) else None
        own = {member: rules[member] for member in members}
        for timeline in _timelines(records, own, usable, device, stop or threading.Event()):
            on_timeline(timeline)

    in_parallel(track_group, list(records.by_group(list(rules)).values()))


def _timelines(
    records: Records,
    rules: Mapping[int, PhaseRules],
    history: RunHistory | None,
    device: Any,
    stop: threading.Event,
) -> Iterator[Timeline]:
    """Of some members of one group, whose records are read once for them all."""
    if stop.is_set():
        return
    members = list(rules)
    group, _ = records.manifest.place(members[0])
    table = records.evaluations(group)
    headings = {member: _heading(records, member, rules[member]) for member in members}
    if not len(table.steps):
        yield from headings.values()
        return
    evaluations = from_table(table, records.manifest.groups[group].members)
    last_step = int(table.steps[-1])
    diverged = records.diverged_steps(group)
    stored = records.examples(members[0])

    recorded = {}
    examples = {}
    finders = {}
    for member in members:
        if stop.is_set():
            return
        end = diverged.get(member, last_step + 1)
        results = evaluations.sel(member=member, step=slice(end - 1), drop=True)
        shortcuts: list[Shortcut] = []
        examples[member] = stored
        if _can_adopt(rules[member], history) and history and results.sizes["step"]:
            answers = top_answers(history, member, results.step.values.tolist(), device)
            shortcuts, guesses = find_shortcuts(history, member, answers, rules[member], device)
            examples[member] = replace(stored, heuristics=stored.heuristics | guesses)
            results = _with_agreement(results.assign(top_answer=answers), examples[member])
            results = results.drop_vars("top_answer")
        labeller, criterion = labeller_for(rules[member], examples[member], table.values)
        recorded[member] = results
        finders[member] = PhaseFinder(labeller, results, rules[member].hold)
        progress = {
            "diverged_step": diverged.get(member),
            "last_step": last_step,
            "finished": last_step == records.manifest.members[member].last_step,
            "criterion": criterion,
            "shortcuts": shortcuts,
        }
        headings[member] = headings[member].model_copy(update=progress)

    distances = None
    if history:
        # The programs of training, so that their compilation and their very bits are reused.
        probes = history.group(members[0], device).programs.recorded_probes
        if not any(heading.criterion for heading in headings.values()):
            probes = probes[:1]
        if any(heading.shortcuts for heading in headings.values()):
            probes += (TopAnswers(),)
        distances = _locate(history, finders, examples, probes, device, stop)
    for member in members:
        if stop.is_set():
            return
        end = diverged.get(member, last_step + 1)
        phases = finders[member].phases(end, is_located=distances is not None)
        timeline = with_findings(headings[member], phases, recorded[member], examples[member])
        if distances is not None:
            located = {"located": True, "copy_distance": distances[member]}
            timeline = timeline.model_copy(update=located)
        yield timeline


def _locate(
    history: RunHistory,
    finders: Mapping[int, PhaseFinder],
    examples: Mapping[int, EvaluationSet],
    probes: Sequence[Probe],
    device: Any,
    stop: threading.Event,
) -> dict[int, float] | None:
    """Measure the steps around all members' boundaries at once.

    Returns:
        How far each member's furthest copy of a step was, or None if the steps are lost.
    """
    members = list(finders)
    distances = dict.fromkeys(members, 0.0)
    unsettled = members
    while True:
        wanted = {member: sorted(finders[member].wanted_steps()) for member in unsettled}
        unsettled = [member for member in unsettled if wanted[member]]
        if not unsettled:
            return distances
        tables = defaultdict(list)
        try:
            for snapshots in _gathered(history.weights(wanted, device)):
                if stop.is_set():
                    return None
                table = history.apply_to_rows(probes, members, snapshots, device)
                for member in np.unique(snapshots.members).tolist():
                    tables[member].append(table.select(snapshots.members == member))
        except MismatchError:  # Steps between evaluations were not stored, and drift here.
            return None
        for member in unsettled:
            results = from_table(Table.join(tables[member]), [member]).isel(member=0, drop=True)
            finders[member].add(_with_agreement(results, examples[member]))
            distances[member] = max(distances[member], float(results[COPY_DISTANCE].max()))


def _gathered(each: Iterator[Snapshots]) -> Iterator[Snapshots]:
    """Join small reads, so that an accelerator's calls are full."""
    parts = []
    size = 0
    for snapshots in each:
        parts.append(snapshots)
        size += sum(array.nbytes for array in snapshots.params.values())
        if size >= _GATHERED_BYTES:
            yield jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
            parts = []
            size = 0
    if parts:
        yield jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _with_agreement(results: xr.Dataset, examples: EvaluationSet) -> xr.Dataset:
    """Training did not record whether the member follows an adopted shortcut."""
    known = results.heuristic.values.tolist() if "agrees" in results else []
    adopted = [name for name in examples.heuristics if name not in known]
    if not adopted:
        return results
    agrees = list(results.agrees.values.swapaxes(0, 1)) if known else []
    for name in adopted:
        matches = results.top_answer.values == examples.heuristics[name]
        agrees.append(np.array([at_every_answer(step, examples.mask) for step in matches]))
    results = results.drop_dims("heuristic", errors="ignore")
    results["agrees"] = (("step", "heuristic", "example"), np.stack(agrees, axis=1))
    return results.assign_coords(heuristic=[*known, *adopted])


def _heading(records: Records, member: int, rules: PhaseRules) -> Timeline:
    """What a timeline says before any step is judged."""
    record = records.manifest.members[member]
    return Timeline(
        member=member,
        settings=records.manifest.swept(member),
        outcome="pending",
        rules=rules,
        interventions=interventions_of(record.settings, record.first_step),
    )


def _can_adopt(rules: PhaseRules, history: RunHistory | None) -> bool:
    if rules.adopt_shortcuts and history is None:
        warnings.warn(
            "No shortcuts were adopted, since finding them runs the model. Let phases be located, "
            "and trust the run's code if it has any.",
            stacklevel=1,
        )
    return rules.adopt_shortcuts
