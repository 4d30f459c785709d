"""What a page knows of every member, whether or not it has its curves: label, phases and seeds."""

import json
import math
from collections.abc import Sequence
from typing import Any

from jaxattn.analysis.accounts.forks import describe_changes
from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.setting_names import describe_settings, describe_value, short_key
from jaxattn.analysis.timeline import Timeline
from jaxattn.report.page import contents
from jaxattn.runs.explaining.summary import Placed
from jaxattn.runs.status import Status
from jaxattn.store.manifest import ARM

MOST_LEVELS = 6
_MOST_INTERVENTIONS = 8
_MOST_LEVEL_ROWS = 128
Entry = dict[str, Any]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def entries_of(placed: Placed, runs: Sequence[Placed], status: Status) -> list[Entry]:
    origins = placed.origins(runs)
    entries = []
    for timeline in placed.timelines:
        parts = [describe_settings(timeline.settings)]
        if origins and ARM not in timeline.settings:  # An arm's name says what it changes.
            changed = origins[timeline.member].changed or {}
            unswept = {key: both for key, both in changed.items() if key not in timeline.settings}
            parts.append(describe_changes(unswept))
        label = f"{placed.name} {timeline.member}".strip()
        if any(parts):
            label += ": " + ", ".join(filter(None, parts))
        entries.append({"label": label, "outcome": _outcome(timeline, status)} | _entry(timeline))
    return entries


def _outcome(timeline: Timeline, status: Status) -> str:
    if timeline.diverged_step is not None:
        return f"diverged at step {timeline.diverged_step:,}"
    if timeline.last_step is None:
        return "not begun"
    phase = timeline.phases[-1]
    where = "between phases" if phase.name == "transition" else phase.name
    text = f"{where} from step {phase.start:,}"
    if timeline.finished:
        return text
    if status.state == "training":
        return f"{text}, still training"
    return f"{text}, stopped at step {timeline.last_step:,}"


def _entry(timeline: Timeline) -> Entry:
    interventions = [
        [contents.shortened(intervention.name, 60), intervention.start, intervention.end]
        for intervention in timeline.interventions[:_MOST_INTERVENTIONS]
    ]
    by_level = [
        [
            contents.shortened(one.stratum, 40),
            one.level,
            one.examples,
            f"{one.baseline:.1%}",
            f"{one.accuracy:.1%}",
        ]
        for one in timeline.last_by_level[:_MOST_LEVEL_ROWS]
    ]
    return {
        "phases": [[one.name, one.start, one.end, one.start_interval] for one in timeline.phases],
        "acts": interventions,
        "remark": contents.shortened(timeline.describe_outcome(), 400),
        "transition": timeline.transition_step,
        "heuristicEnd": timeline.heuristic_end,
        "diverged": timeline.diverged_step,
        "last": timeline.last_step,
        "levels": min(len(timeline.hard_examples_by_level), MOST_LEVELS),
        "byLevel": by_level,
        "changed": {key: as_text(value) for key, value in timeline.settings.items()},
        "isPartial": True,  # Of its settings, only the swept ones are listed.
    }


def add_conditions(page: contents.Page, placed: Placed) -> None:
    """Members that differ only in their seeds share a place on the axis."""
    assert page.conditions
    conditions = by_condition(placed.timelines)
    keys = list(dict.fromkeys(key for settings, _ in conditions for key in settings))
    is_one_key = len(keys) == 1 and all(settings for settings, _ in conditions)
    if is_one_key and all(type(settings[keys[0]]) in (int, float) for settings, _ in conditions):
        conditions.sort(key=lambda condition: condition[0][keys[0]])
    axis_names_key = is_one_key and not placed.name
    page.conditions["axis"] = short_key(keys[0]) if axis_names_key else ""
    for settings, seeds in conditions:
        label = describe_value(settings[keys[0]]) if axis_names_key else describe_settings(settings)
        summary = summarise(seeds)
        group: Entry = {
            "label": f"{placed.name} {label}".strip(),
            "members": [placed.first + timeline.member for timeline in seeds],
            "seeds": summary["members"],
        }
        if len(seeds) > 1:
            for name in ("median", "low", "high", "coverage"):
                group[name] = summary[name] if math.isfinite(summary[name]) else None
        page.conditions["groups"].append(group)
