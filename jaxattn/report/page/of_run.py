"""A run's page: every member's phases, and what training recorded."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
import yaml

from jaxattn.analysis.recorded import further_results
from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.timeline import Timeline, describe_settings, describe_value, short_key
from jaxattn.api.run import Run
from jaxattn.errors import InputError
from jaxattn.report.page.contents import CURVE_VALUES, Page, course, shortened, spread
from jaxattn.report.page.replaying import replayed
from jaxattn.report.results import baselines_of, further_accuracies, lines_of

_MOST_MEMBERS, _MOST_RESULTS = 256, 12
_MOST_HEURISTICS = _MOST_LEVELS = 6


def page_of_run(run: Run, members: Iterable[int] | None, progress: bool) -> Page:
    timelines, notes = run.phases(locate=False), []
    metrics = run.metrics  # After the timelines, so that it reaches as far in a growing run.
    chosen = _chosen(members, len(timelines))
    begun = [timelines[member] for member in chosen if timelines[member].last_step is not None]
    if len(chosen) < len(timelines):
        notes.append(
            f"{len(chosen)} of the {len(timelines)} members have curves. --members chooses others."
        )
    rules = dict.fromkeys(one.describe_rule() for one in timelines if one.phases)
    data = dict.fromkeys(one.data for one in timelines if one.data)
    notes += {one.describe_steering() for one in timelines} - {""}
    notes += [shortened(note, 400) for note in (*list(data)[:3], *list(rules)[:3])]
    if any(timeline.phases and not timeline.located for timeline in timelines):
        notes.append("Some phase boundaries are at the next evaluation, and not at the exact step.")

    entries = list(map(_entry, timelines))
    for timeline in begun:
        own = metrics.sel(member=timeline.member, step=slice(timeline.last_step))
        own = own.dropna("step", how="all")
        if own.sizes["step"]:
            curves, budget = _curves(own, timeline), CURVE_VALUES // len(begun)
            entries[timeline.member] |= course(curves, own, budget, _results(own))
    shown = {m: entry["steps"] for m, entry in enumerate(entries) if entry.get("steps")}
    details, reasons = replayed(run, shown, progress)
    for member, detail in details.items():
        entries[member]["detail"] = detail

    settings = yaml.safe_dump(
        run.settings, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
    return Page(
        title=run.path.name,
        summary=_summary(timelines),
        members=entries,
        conditions=_conditions(timelines),
        settings=shortened(settings, 50_000),
        versions=run.environments,
        notes=[*notes, *reasons],
    )


def _chosen(members: Iterable[int] | None, count: int) -> list[int]:
    if members is None:
        return spread(range(count), _MOST_MEMBERS)
    given = list(members) if isinstance(members, Iterable) else []
    if not all(one in range(count) for one in given) or not 0 < len(set(given)) <= _MOST_MEMBERS:
        raise InputError(
            f"members needs a list of 1 to {_MOST_MEMBERS} ids, from 0 to {count - 1}."
        )
    return sorted(set(map(int, given)))


def _outcome(timeline: Timeline) -> str:
    if timeline.diverged_step is not None:
        return f"diverged at step {timeline.diverged_step}"
    if timeline.last_step is None:
        return "not begun"
    phase = timeline.phases[-1]
    return f"{phase.name} from step {phase.start}" + ", still training" * (not timeline.finished)


def _entry(timeline: Timeline) -> dict[str, Any]:
    label = f"{timeline.member}: {describe_settings(timeline.settings)}".removesuffix(": ")
    return {
        "label": shortened(label, 80),
        "outcome": _outcome(timeline),
        "phases": [[phase.name, phase.start, phase.end] for phase in timeline.phases],
        "acts": [
            [shortened(one.name, 60), one.start, one.end] for one in timeline.interventions[:8]
        ],
        "transition": timeline.transition_step,
        "heuristicEnd": timeline.heuristic_end,
        "diverged": timeline.diverged_step,
        "last": timeline.last_step,
        "levels": min(len(timeline.hard_examples_by_level), _MOST_LEVELS),
    }


def _curves(own: xr.Dataset, timeline: Timeline) -> dict[str, xr.DataArray]:
    curves = {"accuracy": own.accuracy}
    if "heuristic_agreement" in own:
        agreements = own.heuristic_agreement.dropna("heuristic", how="all")
        curves["where no shortcut works"] = own.hard_accuracy
        for name in agreements.heuristic.values[:_MOST_HEURISTICS]:
            curves[f"follows {name}"] = agreements.sel(heuristic=name)
    curves |= further_accuracies(own)
    if by := timeline.rules.by:
        hard = "hard, " * ("heuristic_agreement" in own)
        for level in spread(list(timeline.hard_examples_by_level), _MOST_LEVELS):
            curves[f"{hard}{by} {level}"] = own[f"hard_accuracy_by_{by}"].sel({by: level})
    return curves


def _results(own: xr.Dataset) -> dict[str, dict[str, xr.DataArray]]:
    names = further_results(map(str, own))[:_MOST_RESULTS]
    return {name: lines_of(own, name) | baselines_of(own, name) for name in names}


def _summary(timelines: Sequence[Timeline]) -> str:
    if len(timelines) == 1:
        return f"One member: {_outcome(timelines[0])}."
    steps = sorted(t.transition_step for t in timelines if t.transition_step is not None)
    when = " and ".join(map(str, dict.fromkeys(steps[:1] + steps[-1:])))
    diverged = sum(timeline.outcome == "diverged" for timeline in timelines)
    training = sum(not t.finished and t.outcome != "diverged" for t in timelines)
    return (
        f"{len(steps)} of {len(timelines)} members turned systematic"
        + (f", {'between steps' if 'and' in when else 'at step'} {when}." if steps else ".")
        + f" Diverged: {diverged}." * (diverged > 0)
        + f" Still to finish training: {training}." * (training > 0)
    )


def _conditions(timelines: Sequence[Timeline]) -> dict[str, Any]:
    """Members that differ only in their seeds share a place on the axis."""
    conditions = by_condition(timelines)
    keys = list(dict.fromkeys(key for settings, _ in conditions for key in settings))
    is_one_key = len(keys) == 1 and all(settings for settings, _ in conditions)
    if is_one_key and all(type(one[keys[0]]) in (int, float) for one, _ in conditions):
        conditions.sort(key=lambda condition: condition[0][keys[0]])
    labels = [
        describe_value(settings[keys[0]]) if is_one_key else describe_settings(settings)
        for settings, _ in conditions
    ]
    medians = [summarise(seeds)["median"] if len(seeds) > 1 else np.nan for _, seeds in conditions]
    return {
        "axis": short_key(keys[0]) if is_one_key else "",
        "labels": [shortened(label, 40) for label in labels],
        "members": [[timeline.member for timeline in seeds] for _, seeds in conditions],
        "medians": [median if np.isfinite(median) else None for median in medians],
    }
