"""A run's timelines: stored ones where they still hold, and else new ones.

JAX and xarray load only where they are needed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxattn.analysis.timeline import Shortcut, Timeline, Timelines
from jaxattn.errors import InputError
from jaxattn.runs.records import Records
from jaxattn.settings import validate
from jaxattn.settings.phases import AUTO, PhaseRules

if TYPE_CHECKING:
    from jaxattn.runs.run_history import RunHistory


def timelines_of(
    records: Records,
    thresholds: Mapping[str, Any],
    make_history: Callable[[], "RunHistory"],
    locate: bool,
    members: Sequence[int] | None = None,
) -> Timelines:
    members = records.members(members)
    rules = {}
    found = {}
    for member in members:
        rules[member] = _with_thresholds(records.rules(member), thresholds)
        if rules[member].by == AUTO:
            stratum = make_history().config(member).task.difficulty_stratum
            rules[member] = rules[member].model_copy(update={"by": stratum})
        stored = records.stored_timeline(member)
        if stored and stored.rules == rules[member]:
            found[member] = stored

    missing = {member: rules[member] for member in members if member not in found}
    if missing:
        from jaxattn.runs.tracking import track

        tracked: list[Timeline] = []
        track(records, missing, make_history() if locate else None, members, tracked.append)
        found |= {timeline.member: timeline for timeline in tracked}
    return Timelines(found[member] for member in members)


def shortcuts_of(
    history: "RunHistory", members: Sequence[int], thresholds: Mapping[str, Any]
) -> list[Shortcut]:
    from jaxattn.runs.shortcuts import find_shortcuts
    from jaxattn.runtime.workers import in_parallel

    unused = thresholds.keys() - {"heuristic", "hold"}
    if unused:
        raise InputError(f"{min(unused)} has no bearing on shortcuts. Only heuristic and hold do.")
    records = history.records

    def work(of_group: list[int], device: Any) -> list[Shortcut]:
        rules = {member: _with_thresholds(records.rules(member), thresholds) for member in of_group}
        found = find_shortcuts(history, rules, device)
        return [shortcut for pairs in found.values() for shortcut, _ in pairs]

    each = in_parallel(work, list(records.by_group(members).values()))
    return sorted((one for of_group in each for one in of_group), key=lambda one: one.member)


def _with_thresholds(stored: PhaseRules, thresholds: Mapping[str, Any]) -> PhaseRules:
    written = stored.to_dict()
    if thresholds.keys() & {"metric", "above", "below"}:  # A threshold belongs to its metric.
        written |= {"above": None, "below": None}
    return validate(PhaseRules, written | dict(thresholds))
