"""The page of one run or several: every member's phases, and what training recorded."""

import json
from collections.abc import Iterable, Sequence

import xarray as xr

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.report.page import about, causes, contents, evidence
from jaxattn.report.page.members import MOST_LEVELS, Entry, add_conditions, as_text, entries_of
from jaxattn.report.page.replaying import at_boundaries, replayed
from jaxattn.report.results import (
    accuracies_by_set,
    baselines_of,
    further_accuracies,
    lines_of,
    panel_names,
)
from jaxattn.runs.explaining import stored
from jaxattn.runs.explaining.summary import Placed, summary_of
from jaxattn.runs.run import Run
from jaxattn.runs.status import is_being_written, status_of
from jaxattn.settings import flatten

_MOST_MEMBERS = 256
_MOST_RESULTS = 12
_MOST_SEARCHED = 16
_MOST_HEURISTICS = 6
_MOST_NOTES = 8


def page_of_runs(
    runs: Sequence[Run],
    members: Iterable[int] | None,
    explanation: Explanation | None,
    *,
    circuits: bool,
    shortcuts: bool,
    progress: bool,
) -> contents.Page:
    """Show runs side by side. Members are numbered through, so the first run's keep their ids."""
    have_writers = [is_being_written(run._records) for run in runs]
    placed = _placed(runs)
    chosen = _chosen(members, placed)
    sharing = sum(len(ids) for ids in chosen)  # The members that share the page's budgets.
    page = contents.Page(
        title=" and ".join(run.path.name for run in runs),
        summary=summary_of(placed),
        members=[],
        settings=[_settings(run, 0) for run in runs],
        versions=_versions(runs),
        conditions={"axis": "", "groups": []},
        hints=causes.hints(circuits, shortcuts),
    )
    for index, own in enumerate(placed):
        run = own.run
        status = status_of(run._records, own.timelines, have_writers[index])
        page.statuses.append(f"{own.name}: {status.describe()}".removeprefix(": "))
        entries = [entry | {"run": index} for entry in entries_of(own, placed, status)]
        begun = []
        for member in chosen[index]:
            entries[member]["changed"] = _changes(page.settings[index], _settings(run, member))
            entries[member]["isPartial"] = False
            if own.timelines[member].last_step is not None:
                begun.append(own.timelines[member])
        page.notes += _add_courses(run, begun, entries, sharing, progress)
        searched = contents.spread(begun, max(1, _MOST_SEARCHED // len(runs)))
        page.notes += causes.add(
            run, searched, entries, circuits=circuits, shortcuts=shortcuts, progress=progress
        )
        given = explanation if index == 0 else None
        page.explanation += evidence.add(given or _stored_explanation(own), entries, own.first)
        if own.comparison is not None:
            page.arms[index] = evidence.of_arms(own.comparison)
        add_conditions(page, own)
        page.members += entries
        page.about += _about_the_task(run, begun)

    everyone = [timeline for own in placed for timeline in own.timelines]
    if any(key.endswith("position.base") for timeline in everyone for key in timeline.settings):
        page.about.append(about.ROPE_BASE)
    page.phases = about.of_phases(everyone)
    page.has_shortcuts = any(_has_shortcuts(entry) for entry in page.members)
    page.opening = _opening(placed, page.members)
    page.about = _distinct(page.about)
    page.notes = _distinct(_caveats(everyone, sharing) + page.notes)[:_MOST_NOTES]
    if (circuits or shortcuts) and sharing > _MOST_SEARCHED:
        page.notes.append(f"Up to {_MOST_SEARCHED} members are searched. --members chooses them.")
    if not page.explanation:
        page.hints.append("`jaxattn explain` adds which heads and examples caused each change.")
    return page


def _placed(runs: Sequence[Run]) -> list[Placed]:
    placed = []
    first = 0
    for run, name in zip(runs, _run_names(runs), strict=True):
        timelines = run.phases(locate=_is_finished(run))
        placed.append(Placed(run, timelines, name, first))
        first += len(timelines)
    return placed


def _stored_explanation(placed: Placed) -> Explanation:
    return stored.latest(
        placed.run.path / stored.FOLDER, stored.run_stamp(placed.run, placed.timelines)
    )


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
    paragraphs = [about.of_task(run, begun[0].member)]
    if begun[0].shallow:
        paragraphs.append(contents.shortened(begun[0].shallow, 400))
    tasks = {json.dumps(run.member_settings(timeline.member)["task"]) for timeline in begun}
    if len(tasks) > 1:
        paragraphs.append("Other members have other settings of the task, or other tasks.")
    return paragraphs


def _has_shortcuts(entry: Entry) -> bool:
    return any(name == "where no shortcut works" for name, _ in entry.get("curves", ()))


def _chosen(members: Iterable[int] | None, runs: Sequence[Placed]) -> list[list[int]]:
    """For each run, the members that get curves."""
    counts = [len(placed.timelines) for placed in runs]
    most = max(1, _MOST_MEMBERS // len(counts))
    if members is None:
        return [contents.spread(range(count), most) for count in counts]
    given = list(members) if isinstance(members, Iterable) else []
    are_ids = all(member in range(max(counts)) for member in given)
    if not are_ids or not 0 < len(set(given)) <= most:
        raise InputError(f"members needs a list of 1 to {most} ids, from 0 to {max(counts) - 1}.")
    ids = {int(member) for member in given}
    chosen = {placed.first: ids & set(range(len(placed.timelines))) for placed in runs}
    for placed in runs:
        parent = placed.parent_among(runs)
        for member, origin in enumerate(placed.origins(runs)):
            if parent and (member in ids or origin.member in ids):
                chosen[placed.first].add(member)
                chosen[parent.first].add(origin.member)
    return [contents.spread(sorted(own), most) for own in chosen.values()]


def _run_names(runs: Sequence[Run]) -> list[str]:
    """What tells the runs apart. A lone one needs no name."""
    if len(runs) == 1:
        return [""]
    names = [run.path.name for run in runs]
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
    names = panel_names(results)[:_MOST_RESULTS]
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
    flattered = _distinct(timeline.data for timeline in timelines if timeline.overlap)
    return notes + [contents.shortened(note, 400) for note in flattered[:3]]


def _opening(runs: Sequence[Placed], entries: Sequence[Entry]) -> tuple[int, int | None]:
    """A fork opens beside its parent. Otherwise it is the first member with the most to show."""
    drawn = [place for place, entry in enumerate(entries) if entry.get("steps")] or [0]
    for place in drawn:
        placed = runs[entries[place]["run"]]
        parent = placed.parent_among(runs)
        if parent:
            return parent.first + placed.timelines[place - placed.first].settings["parent"], place

    def interest(place: int) -> tuple[int, bool]:
        return len(entries[place].get("evidence", ())), entries[place]["transition"] is not None

    return max(drawn, key=interest), None


def _settings(run: Run, member: int) -> dict[str, str]:
    flat = flatten(run.member_settings(member))
    return {key: contents.shortened(as_text(value), 400) for key, value in flat.items()}


def _changes(base: dict[str, str], settings: dict[str, str]) -> dict[str, str | None]:
    """The settings that differ from `base`. One that only `base` has is None."""
    return {key: settings.get(key) for key in base | settings if settings.get(key) != base.get(key)}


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
        for level in contents.spread(list(timeline.hard_examples_by_level), MOST_LEVELS):
            accuracy = results[f"hard_accuracy_by_{stratum}"].sel({stratum: level})
            curves[f"{prefix}{stratum} {level}"] = accuracy
    return curves
