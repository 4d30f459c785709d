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
from jaxattn.report.results import baselines_of, further_accuracies, lines_of
from jaxattn.runs.run import Run
from jaxattn.settings import flatten

_MOST_MEMBERS = 256
_MOST_RESULTS = 12
_MOST_SEARCHED = 16
_MOST_HEURISTICS = _MOST_LEVELS = 6
Entry = dict[str, Any]


def page_of_runs(
    runs: Sequence[Run],
    members: Iterable[int] | None,
    circuits: bool,
    shortcuts: bool,
    progress: bool,
) -> contents.Page:
    """The members of all runs are numbered through, so the first run's keep their ids."""
    timelines = [run.phases(locate=False) for run in runs]
    chosen = _chosen(members, list(map(len, timelines)))
    names = _names(runs)
    sharing = sum(map(len, chosen))
    page = contents.Page(
        title=" and ".join(run.path.name for run in runs),
        summary=[],
        members=[],
        settings=[_settings(run, 0) for run in runs],
        versions=list({str(one): one for run in runs for one in run.environments}.values()),
        conditions={"axis": "", "labels": [], "members": [], "medians": []},
    )
    named: list[answer.Named] = []
    for at, (run, own) in enumerate(zip(runs, timelines, strict=True)):
        begun = [own[member] for member in chosen[at] if own[member].last_step is not None]
        entries = [_entry(one, names[at]) | {"run": at} for one in own]
        for member in chosen[at]:
            changed = _changes(page.settings[at], _settings(run, member))
            entries[member] |= {"changed": changed, "isPartial": False}
        page.notes += _add_courses(run, begun, entries, sharing, progress)
        searched = contents.spread(begun, max(1, _MOST_SEARCHED // len(runs)))
        page.notes += causes.add(run, searched, entries, circuits, shortcuts, progress)
        _add_conditions(page, own, names[at], len(page.members))
        named += [answer.Named(len(named) + t.member, _called(t, names[at]), t) for t in own]
        page.members += entries
        page.about += [answer.of_task(run, one.member) for one in begun[:1]]
        if len({json.dumps(run.member_settings(one.member)["task"]) for one in begun}) > 1:
            page.about.append("Other members have other settings of the task, or other tasks.")

    everyone = [one.timeline for one in named]
    page.summary = answer.of_members(named)
    page.phases = answer.of_phases(everyone)
    page.has_shortcuts = any(
        "where no shortcut works" in dict(e.get("curves", ())) for e in page.members
    )
    page.opening = _opening(runs, page.members)
    page.about = list(dict.fromkeys(page.about))
    page.notes = list(dict.fromkeys([*_caveats(everyone, sharing), *page.notes]))[:8]
    page.hints = causes.hints(circuits, shortcuts)
    if (circuits or shortcuts) and sharing > _MOST_SEARCHED:
        page.notes.append(f"Up to {_MOST_SEARCHED} members are searched. --members chooses them.")
    return page


def _chosen(members: Iterable[int] | None, counts: Sequence[int]) -> list[list[int]]:
    """For each run, the members that get curves."""
    most = max(1, _MOST_MEMBERS // len(counts))
    if members is None:
        return [contents.spread(range(count), most) for count in counts]
    given = list(members) if isinstance(members, Iterable) else []
    if not all(one in range(max(counts)) for one in given) or not 0 < len(set(given)) <= most:
        raise InputError(f"members needs a list of 1 to {most} ids, from 0 to {max(counts) - 1}.")
    return [sorted({int(one) for one in given if one < count}) for count in counts]


def _names(runs: Sequence[Run]) -> list[str]:
    """What tells the runs apart. A lone one needs no name."""
    names = [contents.shortened(run.path.name, 30) for run in runs]
    if len(set(names)) < len(runs):
        return [f"{name} ({at + 1})" for at, name in enumerate(names)]
    return names if len(runs) > 1 else [""]


def _add_courses(
    run: Run, begun: Sequence[Timeline], entries: list[Entry], sharing: int, progress: bool
) -> list[str]:
    """Give each member its curves and its examples. Return the reasons for what is missing."""
    if not begun:
        return []
    metrics = run.metrics
    log = run.training_log  # After the timelines, so they reach as far.
    boundaries = {one.member: [phase.start for phase in one.phases[1:]] for one in begun}
    between = at_boundaries(run, boundaries, metrics)
    for timeline in begun:
        member = timeline.member
        own = metrics.sel(member=member, step=slice(timeline.last_step)).dropna("step", how="all")
        if not own.sizes["step"]:
            continue
        own = own.combine_first(between[member]) if member in between else own
        names = further_results(map(str, own))[:_MOST_RESULTS]
        results: dict[str, contents.Lines] = {
            name: lines_of(own, name) | baselines_of(own, name) for name in names
        }
        results |= _logged(log.sel(member=member).reindex(step=own.step), results["loss"])
        budget = contents.CURVE_VALUES // sharing
        curves = _curves(own, timeline)
        entry = contents.course(curves, own, budget, results, boundaries[member])
        by_head = {name: own[name] for name in names}
        maps = contents.head_maps(by_head, entry["steps"], contents.MAP_VALUES // sharing)
        entries[member] |= entry | {"maps": maps} | causes.recorded(own, entry["steps"], sharing)
    shown = {one.member: one for one in begun if entries[one.member].get("steps")}
    details, reasons = replayed(run, shown, sharing, progress)
    for member, detail in details.items():
        entries[member]["detail"] = detail
    return reasons


def _logged(log: xr.Dataset, loss: contents.Lines) -> dict[str, contents.Lines]:
    """The training log, whose loss joins the held-out one."""
    others = {str(name): line for name, line in log.items() if line.notnull().any()}
    losses = {"held out" if name == "loss" else name: line for name, line in loss.items()}
    if "train_loss" in others:
        losses["on that step's batch"] = others.pop("train_loss")
    return {"loss": losses} | {name: {name.replace("_", " "): others[name]} for name in others}


def _caveats(timelines: Sequence[Timeline], shown: int) -> list[str]:
    notes = sorted({one.describe_steering() for one in timelines} - {""})
    if shown < len(timelines):
        notes.append(
            f"{shown} of the {len(timelines)} members have curves. --members chooses others."
        )
    if any(timeline.phases and not timeline.located for timeline in timelines):
        notes.append("Some phase boundaries are at the next evaluation, and not at the exact step.")
    if any(timeline.copy_distance for timeline in timelines):
        notes.append("Some phase boundaries were located on close copies of unstored steps.")
    flattered = dict.fromkeys(one.data for one in timelines if "flatters" in one.data)
    return notes + [contents.shortened(note, 400) for note in list(flattered)[:3]]


def _opening(runs: Sequence[Run], entries: Sequence[Entry]) -> tuple[int, int | None]:
    """A fork opens beside its parent. Otherwise the first member that turned is shown."""
    drawn = [at for at, entry in enumerate(entries) if entry.get("steps")] or [0]
    firsts = np.cumsum([0, *(len(run.members) for run in runs)]).tolist()
    for at in drawn:
        own = entries[at]["run"]
        for first, parent in zip(firsts, runs, strict=False):
            if runs[own].is_fork_of(parent):
                return first + runs[own].members[at - firsts[own]]["parent"], at
    return next((at for at in drawn if entries[at]["transition"] is not None), drawn[0]), None


def _settings(run: Run, member: int) -> dict[str, str]:
    flat = flatten(run.member_settings(member))
    return {key: contents.shortened(_as_text(value), 400) for key, value in flat.items()}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _changes(first: dict[str, str], own: dict[str, str]) -> dict[str, str | None]:
    return {key: own.get(key) for key in first | own if own.get(key) != first.get(key)}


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


def _called(timeline: Timeline, run: str) -> str:
    settings = contents.shortened(describe_settings(timeline.settings), 50)
    name = f"member {timeline.member}"
    if run:
        name += f" of {run}"
    if settings:
        name += f" ({settings})"
    return name


def _entry(timeline: Timeline, run: str) -> Entry:
    label = f"{run} {timeline.member}: {describe_settings(timeline.settings)}".removesuffix(": ")
    acts = timeline.interventions[:8]
    return {
        "label": contents.shortened(label.strip(), 80),
        "outcome": _outcome(timeline),
        "phases": [[phase.name, phase.start, phase.end] for phase in timeline.phases],
        "acts": [[contents.shortened(one.name, 60), one.start, one.end] for one in acts],
        "transition": timeline.transition_step,
        "heuristicEnd": timeline.heuristic_end,
        "diverged": timeline.diverged_step,
        "last": timeline.last_step,
        "levels": min(len(timeline.hard_examples_by_level), _MOST_LEVELS),
        "changed": {k: contents.shortened(_as_text(v), 40) for k, v in timeline.settings.items()},
        "isPartial": True,  # Of its settings, only the swept ones are listed.
    }


def _curves(own: xr.Dataset, timeline: Timeline) -> dict[str, xr.DataArray]:
    curves = {"accuracy": own.accuracy}
    if "heuristic_agreement" in own:
        agreements = own.heuristic_agreement.dropna("heuristic", how="all")
        curves["where no shortcut works"] = own.hard_accuracy
        for name in agreements.heuristic.values[:_MOST_HEURISTICS]:
            curves[f"follows {name}"] = agreements.sel(heuristic=name)
    curves |= further_accuracies(own)
    by = timeline.rules.by
    if by:
        hard = "hard, " if "heuristic_agreement" in own else ""
        for level in contents.spread(list(timeline.hard_examples_by_level), _MOST_LEVELS):
            curves[f"{hard}{by} {level}"] = own[f"hard_accuracy_by_{by}"].sel({by: level})
    return curves


def _add_conditions(
    page: contents.Page, timelines: Sequence[Timeline], run: str, first: int
) -> None:
    """Members that differ only in their seeds share a place on the axis."""
    assert page.conditions
    conditions = by_condition(timelines)
    keys = list(dict.fromkeys(key for settings, _ in conditions for key in settings))
    is_one_key = len(keys) == 1 and all(settings for settings, _ in conditions)
    if is_one_key and all(type(one[keys[0]]) in (int, float) for one, _ in conditions):
        conditions.sort(key=lambda condition: condition[0][keys[0]])
    is_one_key = is_one_key and not run
    page.conditions["axis"] = short_key(keys[0]) if is_one_key else ""
    for settings, seeds in conditions:
        label = describe_value(settings[keys[0]]) if is_one_key else describe_settings(settings)
        median = summarise(seeds)["median"] if len(seeds) > 1 else np.nan
        page.conditions["labels"].append(contents.shortened(f"{run} {label}".strip(), 24))
        page.conditions["members"].append([first + timeline.member for timeline in seeds])
        page.conditions["medians"].append(median if np.isfinite(median) else None)
