"""The page of one run or several: every member's phases, and what training recorded."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxattn.analysis.last_results import further_results
from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.timeline import Timeline, describe_settings, describe_value, short_key
from jaxattn.errors import InputError
from jaxattn.report.page import answer, causes, contents
from jaxattn.report.page.replaying import at_boundaries, replayed
from jaxattn.report.results import accuracies_by_set, baselines_of, further_accuracies, lines_of
from jaxattn.runs.run import Run
from jaxattn.settings import flatten

_MOST_MEMBERS = 256
_MOST_RESULTS = 12
_MOST_SEARCHED = 16
_MOST_HEURISTICS = 6
_MOST_LEVELS = 6
_MOST_INTERVENTIONS = 8
_MOST_NOTES = 8
_MOST_LEVEL_ROWS = 128
Entry = dict[str, Any]


def page_of_runs(
    runs: Sequence[Run],
    members: Iterable[int] | None,
    *,
    circuits: bool,
    shortcuts: bool,
    progress: bool,
) -> contents.Page:
    """Show runs side by side. Members are numbered through, so the first run's keep their ids."""
    timelines_by_run = [run.phases(locate=_is_finished(run)) for run in runs]
    chosen = _chosen(members, [len(timelines) for timelines in timelines_by_run])
    sharing = sum(len(ids) for ids in chosen)  # The members that share the page's budgets.
    run_names = _run_names(runs)
    page = contents.Page(
        title=" and ".join(run.path.name for run in runs),
        summary=[],
        members=[],
        settings=[_settings(run, 0) for run in runs],
        versions=_versions(runs),
        conditions={"axis": "", "labels": [], "members": [], "medians": []},
        hints=causes.hints(circuits, shortcuts),
    )
    everyone: list[Timeline] = []
    member_names = []
    for index, run in enumerate(runs):
        timelines = timelines_by_run[index]
        run_name = run_names[index]
        entries = [_entry(timeline, run_name) | {"run": index} for timeline in timelines]
        begun = []
        for member in chosen[index]:
            entries[member]["changed"] = _changes(page.settings[index], _settings(run, member))
            entries[member]["isPartial"] = False
            if timelines[member].last_step is not None:
                begun.append(timelines[member])
        page.notes += _add_courses(run, begun, entries, sharing, progress)
        searched = contents.spread(begun, max(1, _MOST_SEARCHED // len(runs)))
        page.notes += causes.add(
            run, searched, entries, circuits=circuits, shortcuts=shortcuts, progress=progress
        )
        _add_conditions(page, timelines, run_name, first=len(page.members))
        page.members += entries
        page.about += _about_the_task(run, begun)
        everyone += timelines
        member_names += [_member_name(timeline, run_name) for timeline in timelines]

    page.summary = answer.of_members(everyone, member_names)
    page.phases = answer.of_phases(everyone)
    page.has_shortcuts = any(_has_shortcuts(entry) for entry in page.members)
    page.opening = _opening(runs, page.members)
    page.about = _distinct(page.about)
    page.notes = _distinct(_caveats(everyone, sharing) + page.notes)[:_MOST_NOTES]
    if (circuits or shortcuts) and sharing > _MOST_SEARCHED:
        page.notes.append(f"Up to {_MOST_SEARCHED} members are searched. --members chooses them.")
    return page


def _is_finished(run: Run) -> bool:
    return all(row["saved_step"] == row["last_step"] for row in run._records.overview())


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _versions(runs: Sequence[Run]) -> list[dict[str, str]]:
    distinct = {str(versions): versions for run in runs for versions in run.environments}
    return list(distinct.values())


def _about_the_task(run: Run, begun: Sequence[Timeline]) -> list[str]:
    if not begun:
        return []
    paragraphs = [answer.of_task(run, begun[0].member)]
    if begun[0].shallow:
        paragraphs.append(contents.shortened(begun[0].shallow, 400))
    tasks = {json.dumps(run.member_settings(timeline.member)["task"]) for timeline in begun}
    if len(tasks) > 1:
        paragraphs.append("Other members have other settings of the task, or other tasks.")
    return paragraphs


def _has_shortcuts(entry: Entry) -> bool:
    return any(name == "where no shortcut works" for name, _ in entry.get("curves", ()))


def _chosen(members: Iterable[int] | None, counts: Sequence[int]) -> list[list[int]]:
    """For each run, the members that get curves."""
    most = max(1, _MOST_MEMBERS // len(counts))
    if members is None:
        return [contents.spread(range(count), most) for count in counts]
    given = list(members) if isinstance(members, Iterable) else []
    are_ids = all(member in range(max(counts)) for member in given)
    if not are_ids or not 0 < len(set(given)) <= most:
        raise InputError(f"members needs a list of 1 to {most} ids, from 0 to {max(counts) - 1}.")
    ids = sorted({int(member) for member in given})
    return [[member for member in ids if member < count] for count in counts]


def _run_names(runs: Sequence[Run]) -> list[str]:
    """What tells the runs apart. A lone one needs no name."""
    if len(runs) == 1:
        return [""]
    names = [contents.shortened(run.path.name, 30) for run in runs]
    if len(set(names)) < len(runs):
        return [f"{name} ({number})" for number, name in enumerate(names, start=1)]
    return names


def _add_courses(
    run: Run, begun: Sequence[Timeline], entries: list[Entry], sharing: int, progress: bool
) -> list[str]:
    """Give each member its curves and its examples. Return the reasons for what is missing."""
    if not begun:
        return []
    metrics = run.metrics
    log = run.training_log  # After the timelines, so they reach as far.
    boundaries = {
        timeline.member: [phase.start for phase in timeline.phases[1:]] for timeline in begun
    }
    between_evaluations = at_boundaries(run, boundaries, metrics)
    shown = {}
    for timeline in begun:
        member = timeline.member
        results = metrics.sel(member=member, step=slice(timeline.last_step))
        results = results.dropna("step", how="all")
        if not results.sizes["step"]:
            continue
        if member in between_evaluations:
            results = results.combine_first(between_evaluations[member])
        member_log = log.sel(member=member).reindex(step=results.step)
        entries[member] |= _course(results, member_log, timeline, boundaries[member], sharing)
        if entries[member]["steps"]:
            shown[member] = timeline
    details, reasons = replayed(run, shown, sharing, progress)
    for member, detail in details.items():
        entries[member]["detail"] = detail
    return reasons


def _course(
    results: xr.Dataset,
    log: xr.Dataset,
    timeline: Timeline,
    boundaries: Sequence[int],
    sharing: int,
) -> Entry:
    """All that the page draws of one member against the step."""
    names = further_results(map(str, results))[:_MOST_RESULTS]
    panels: dict[str, contents.Lines] = {
        name: lines_of(results, name) | baselines_of(results, name) for name in names
    }
    if "strategy_weight" in results:
        panels = _by_strategy(results) | panels
    panels |= _logged(log, panels["loss"])
    course = contents.course(
        _curves(results, timeline),
        results,
        budget=contents.CURVE_VALUES // sharing,
        results=panels,
        favoured=boundaries,
    )
    steps = course["steps"]
    by_name = {name: results[name] for name in names}
    if "clearance" in course:
        course["clear"] = [
            [f"L{span.layer}H{span.head}", span.kind, span.start, span.end]
            for span in timeline.clear_heads
        ]
    course["maps"] = contents.head_maps(by_name, steps, budget=contents.MAP_VALUES // sharing)
    return course | causes.recorded(results, steps, sharing)


def _by_strategy(results: xr.Dataset) -> dict[str, contents.Lines]:
    """All have a line, since the weights are stacked."""
    names = results.strategy_weight.dropna("strategy", how="all").strategy.values.tolist()
    return {
        result: {name: results[result].sel(strategy=name) for name in names}
        for result in ("strategy_weight", "strategy_kl")
        if names
    }


def _logged(log: xr.Dataset, loss: contents.Lines) -> dict[str, contents.Lines]:
    """The training log, whose loss joins the held-out one."""
    losses = {"held out" if name == "loss" else name: line for name, line in loss.items()}
    panels: dict[str, contents.Lines] = {}
    for key, line in log.items():
        name = str(key)
        if line.isnull().all():
            continue
        if name == "train_loss":
            losses["on that step's batch"] = line
        else:
            panels[name] = {name.replace("_", " "): line}
    return {"loss": losses, **panels}


def _caveats(timelines: Sequence[Timeline], shown: int) -> list[str]:
    notes = sorted({timeline.describe_steering() for timeline in timelines} - {""})
    if shown < len(timelines):
        notes.append(
            f"{shown} of the {len(timelines)} members have curves. --members chooses others."
        )
    if any(timeline.phases and not timeline.located for timeline in timelines):
        notes.append("Some phase boundaries are at the next evaluation, and not at the exact step.")
    if any(timeline.copy_distance for timeline in timelines):
        notes.append("Some phase boundaries were located on close copies of unstored steps.")
    flattered = _distinct(timeline.data for timeline in timelines if "flatters" in timeline.data)
    return notes + [contents.shortened(note, 400) for note in flattered[:3]]


def _opening(runs: Sequence[Run], entries: Sequence[Entry]) -> tuple[int, int | None]:
    """A fork opens beside its parent. Otherwise the first member that turned is shown."""
    drawn = [place for place, entry in enumerate(entries) if entry.get("steps")] or [0]
    first_places = np.cumsum([0, *(len(run.members) for run in runs)]).tolist()
    for place in drawn:
        index = entries[place]["run"]
        run = runs[index]
        swept = run.members[place - first_places[index]]
        for parent_index, parent in enumerate(runs):
            if run.is_fork_of(parent):
                return first_places[parent_index] + swept["parent"], place
    for place in drawn:
        if entries[place]["transition"] is not None:
            return place, None
    return drawn[0], None


def _settings(run: Run, member: int) -> dict[str, str]:
    flat = flatten(run.member_settings(member))
    return {key: contents.shortened(_as_text(value), 400) for key, value in flat.items()}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _changes(base: dict[str, str], settings: dict[str, str]) -> dict[str, str | None]:
    """The settings that differ from `base`. One that only `base` has is None."""
    return {key: settings.get(key) for key in base | settings if settings.get(key) != base.get(key)}


def _outcome(timeline: Timeline) -> str:
    if timeline.diverged_step is not None:
        return f"diverged at step {timeline.diverged_step:,}"
    if timeline.last_step is None:
        return "not begun"
    phase = timeline.phases[-1]
    where = "between phases" if phase.name == "transition" else phase.name
    text = f"{where} from step {phase.start:,}"
    if not timeline.finished:
        text += ", still training"
    return text


def _member_name(timeline: Timeline, run_name: str) -> str:
    settings = contents.shortened(describe_settings(timeline.settings), 50)
    name = f"member {timeline.member}"
    if run_name:
        name += f" of {run_name}"
    if settings:
        name += f" ({settings})"
    return name


def _entry(timeline: Timeline, run_name: str) -> Entry:
    label = f"{run_name} {timeline.member}"
    if timeline.settings:
        label += f": {describe_settings(timeline.settings)}"
    interventions = [
        [contents.shortened(intervention.name, 60), intervention.start, intervention.end]
        for intervention in timeline.interventions[:_MOST_INTERVENTIONS]
    ]
    swept = {
        key: contents.shortened(_as_text(value), 40) for key, value in timeline.settings.items()
    }
    return {
        "label": contents.shortened(label.strip(), 80),
        "outcome": _outcome(timeline),
        "phases": [[phase.name, phase.start, phase.end] for phase in timeline.phases],
        "acts": interventions,
        "remark": contents.shortened(timeline.describe_outcome(), 400),
        "transition": timeline.transition_step,
        "heuristicEnd": timeline.heuristic_end,
        "diverged": timeline.diverged_step,
        "last": timeline.last_step,
        "levels": min(len(timeline.hard_examples_by_level), _MOST_LEVELS),
        "byLevel": [
            [
                contents.shortened(one.stratum, 40),
                one.level,
                one.examples,
                f"{one.baseline:.1%}",
                f"{one.accuracy:.1%}",
            ]
            for one in timeline.last_by_level[:_MOST_LEVEL_ROWS]
        ],
        "changed": swept,
        "isPartial": True,  # Of its settings, only the swept ones are listed.
    }


def _curves(results: xr.Dataset, timeline: Timeline) -> dict[str, xr.DataArray]:
    curves = {"accuracy": results.accuracy}
    has_heuristics = "heuristic_agreement" in results
    if has_heuristics:
        agreements = results.heuristic_agreement.dropna("heuristic", how="all")
        curves["where no shortcut works"] = results.hard_accuracy
        for name in agreements.heuristic.values[:_MOST_HEURISTICS]:
            curves[f"follows {name}"] = agreements.sel(heuristic=name)
    curves |= further_accuracies(results)
    curves |= accuracies_by_set(results, timeline)
    stratum = timeline.rules.by
    if stratum:
        prefix = "hard, " if has_heuristics else ""
        for level in contents.spread(list(timeline.hard_examples_by_level), _MOST_LEVELS):
            accuracy = results[f"hard_accuracy_by_{stratum}"].sel({stratum: level})
            curves[f"{prefix}{stratum} {level}"] = accuracy
    return curves


def _add_conditions(
    page: contents.Page, timelines: Sequence[Timeline], run_name: str, first: int
) -> None:
    """Members that differ only in their seeds share a place on the axis."""
    assert page.conditions
    conditions = by_condition(timelines)
    keys = _distinct(key for settings, _ in conditions for key in settings)
    is_one_key = len(keys) == 1 and all(settings for settings, _ in conditions)
    if is_one_key and all(type(settings[keys[0]]) in (int, float) for settings, _ in conditions):
        conditions.sort(key=lambda condition: condition[0][keys[0]])
    axis_names_key = is_one_key and not run_name
    page.conditions["axis"] = short_key(keys[0]) if axis_names_key else ""
    for settings, seeds in conditions:
        label = describe_value(settings[keys[0]]) if axis_names_key else describe_settings(settings)
        median = summarise(seeds)["median"] if len(seeds) > 1 else np.nan
        page.conditions["labels"].append(contents.shortened(f"{run_name} {label}".strip(), 24))
        page.conditions["members"].append([first + timeline.member for timeline in seeds])
        page.conditions["medians"].append(median if np.isfinite(median) else None)
