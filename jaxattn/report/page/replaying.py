"""What a page shows that training did not record. It is replayed from stored steps only.

Those are quick to read, and the same on any machine.
"""

import json
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import xarray as xr

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import ChangedCodeError, JaxattnError
from jaxattn.model import Model
from jaxattn.positions import RoPE
from jaxattn.probes import Accuracy, PlaneScores, Probe, Scores
from jaxattn.probes.contract import by_layer
from jaxattn.report.page import contents
from jaxattn.report.page import examples as shown_examples
from jaxattn.report.page.wrong_answers import wrong_answers
from jaxattn.runs.run import Run
from jaxattn.runtime.compiling import shapes_of
from jaxattn.settings import EvaluationSchedule
from jaxattn.tasks.feeding import fed_parts, is_next_token_task

SCORED_EXAMPLES = 32
_MOST_QUERIES = 36
_ENOUGH_FRAMES = 24
_MOST_BOUNDARIES = 128
_MOST_REASONS = 5
_ANSWER_VALUES = 10
# These bound the time: the steps replayed over all members, and the weights read for them.
_MOST_FRAMES = 2400
_MOST_WEIGHTS = 400_000_000


@contextmanager
def noting_failure(what: str, reasons: list[str]) -> Iterator[None]:
    """Turn an error into a reason for the page's notes, unless the run's own code has changed."""
    try:
        yield
    except ChangedCodeError:
        raise
    except JaxattnError as error:
        reasons.append(f"{what}: {contents.shortened(error, 400)}")


def stored_near(stored: Sequence[int], steps: Iterable[int]) -> list[int]:
    """For each of the steps, return the last stored one that is not after it."""
    return sorted({stored[max(0, bisect_right(stored, step) - 1)] for step in steps})


def at_boundaries(
    run: Run, boundaries: Mapping[int, Sequence[int]], metrics: xr.Dataset
) -> dict[int, xr.Dataset]:
    """Measure accuracy and scores where phases begin between evaluations, if at few steps."""
    unevaluated = {}
    for member, starts in boundaries.items():
        evaluated = metrics.loss.sel(member=member).dropna("step").step
        unevaluated[member] = set(starts) - set(evaluated.values.tolist())
    if sum(len(wanted) for wanted in unevaluated.values()) > _MOST_BOUNDARIES:
        return {}
    by_member = {}
    for member, wanted in unevaluated.items():
        steps = sorted(wanted.intersection(run.stored_steps(member)))
        if not steps:
            continue
        # As training has them, so that its compiled programs are used.
        probes: list[Probe] = [Accuracy(per_example=True)]
        options = _recorded_scores(run.member_settings(member))
        if options is not None:
            probes.append(Scores(**options))
        try:
            results = run.replay(probes, steps, [member]).isel(member=0, drop=True)
        except JaxattnError:  # `replayed` says why.
            continue
        by_member[member] = results[[name for name in results if name in metrics]]
    return by_member


def replayed(
    run: Run, timelines: Mapping[int, Timeline], sharing: int, progress: bool
) -> tuple[dict[int, dict[str, Any]], list[str]]:
    """Return each member's examples and scores by plane, and why any are missing."""
    groups: dict[str, list[Timeline]] = defaultdict(list)
    for member, timeline in timelines.items():
        groups[_replay_key(run.member_settings(member), timeline)].append(timeline)
    details: dict[int, dict[str, Any]] = {}
    reasons: list[str] = []
    for group in groups.values():
        with noting_failure("Attention is missing for some members", reasons):
            details |= _details(run, group, sharing, progress)
    return details, list(dict.fromkeys(reasons))[:_MOST_REASONS]


def _replay_key(settings: Mapping[str, Any], timeline: Timeline) -> str:
    """Members with the same key have the same shapes, examples and steps."""
    model = dict(settings["model"])
    position = model.pop("position") if isinstance(model.get("position"), dict) else {}
    planes = [position.get("name"), position.get("planes"), len(position.get("angles") or ())]
    shared = [settings[section] for section in ("task", "evaluate", "checkpoint")]
    return json.dumps([model, planes, shared, _last_finite_step(timeline), timeline.rules.by])


def _last_finite_step(timeline: Timeline) -> int:
    if timeline.diverged_step:
        return timeline.diverged_step - 1
    return timeline.last_step or 0


def _details(
    run: Run, timelines: Sequence[Timeline], sharing: int, progress: bool
) -> dict[int, dict[str, Any]]:
    """Replay members that have one `_replay_key`, in as much detail as fits in the page."""
    members = [timeline.member for timeline in timelines]
    task = run.member_task(members[0])
    examples = run.member_examples(members[0])
    boundaries = sorted({phase.start for timeline in timelines for phase in timeline.phases})
    steps = _stored_evaluations(run, timelines, boundaries)

    model = run.model(steps[0], members[0])
    layers = model.attention_layers()
    activations = shapes_of(lambda: model(examples.as_batch()[:1])).activations
    patterns = jax.eval_shape(partial(by_layer, site="pattern"), activations)
    heads = math.prod(patterns.shape[1:3])
    planes = max(layer.geometry.query_key_width for layer in layers) // 2
    weights = sum(array.size for array in jax.tree.leaves(model.params))
    frames_in_time = max(2, min(_MOST_FRAMES, _MOST_WEIGHTS // weights) // sharing)

    def frame_count(chosen: Mapping[str, shown_examples.Shown], is_whole: bool) -> int:
        lengths = [len(shown.keys) for shown in chosen.values()]
        if is_whole and max(lengths) > _MOST_QUERIES:
            return 0
        per_head = 3 * (planes + 2)
        for keys in lengths:
            queries = keys if is_whole else 1
            per_head += queries * (keys + 1)
        per_frame = heads * per_head + _ANSWER_VALUES * len(lengths)
        frames_in_space = contents.DETAIL_VALUES // sharing // per_frame
        return min(frames_in_space, frames_in_time, len(steps))

    is_causal = all(layer.geometry.causal for layer in layers)
    every = shown_examples.choose(examples, timelines[0].rules.by, task, is_causal)
    only_first = dict(list(every.items())[:1])
    # The richest layout that leaves enough steps: `max` takes the first of equals.
    layouts = [(every, True), (every, False), (only_first, False)]
    chosen, is_whole = max(layouts, key=lambda layout: min(frame_count(*layout), _ENOUGH_FRAMES))
    frames = contents.thinned(steps, frame_count(chosen, is_whole), boundaries)
    if not frames:
        raise JaxattnError("their heads do not fit in the page. Choose fewer with --members.")

    scored = min(SCORED_EXAMPLES, len(examples))
    batch = examples.as_batch()
    has_answers = batch.answer.dtype.kind != "f" and not is_next_token_task(task, batch)
    writes = has_answers and bool(fed_parts(task, batch).any())
    probes: list[Probe] = [
        shown_examples.ReadExamples(shown=tuple(chosen.values()), is_whole=is_whole, writes=writes)
    ]
    if _has_plane_scores(model, last_query=max(shown.query for shown in chosen.values())):
        probes.append(_plane_scores(run.member_settings(members[0]), scored))
    results = run.replay(probes, frames, members, progress=progress)
    details = {}
    for member in members:
        member_results = results.sel(member=member)
        details[member] = {
            "steps": frames,
            "headAxes": contents.head_axes(results),
            "basis": f"{scored} examples",
            "planes": contents.planes(member_results),
            "examples": shown_examples.described(member_results, chosen, examples, task, is_whole),
        }
    erring = [one.member for one in timelines if one.last_results.get("accuracy") != 1]
    if has_answers and erring:
        for member, rows in wrong_answers(run, erring, steps[-1]).items():
            details[member]["wrong"] = {"step": steps[-1], "rows": rows}
    return details


def _stored_evaluations(
    run: Run, timelines: Sequence[Timeline], boundaries: Sequence[int]
) -> list[int]:
    """The steps that all these members store, nearest to their evaluations and boundaries."""
    stored_by_member = [set(run.stored_steps(timeline.member)) for timeline in timelines]
    stored = sorted(set.intersection(*stored_by_member))
    evaluate = run.member_settings(timelines[0].member)["evaluate"]
    schedule = EvaluationSchedule(every=evaluate["every"], growth=evaluate["growth"])
    evaluations = schedule.steps(stored[0], _last_finite_step(timelines[0]))
    return stored_near(stored, [*evaluations, *boundaries])


def _has_plane_scores(model: Model, last_query: int) -> bool:
    """They need the same RoPE planes in every layer, and two keys to swap before the query."""
    layers = model.attention_layers()
    are_alike = len({(layer.encoding, layer.geometry) for layer in layers}) == 1
    sees_two_keys = last_query >= 2 and all(
        not layer.window or layer.window > 2 for layer in layers
    )
    return are_alike and sees_two_keys and isinstance(layers[0].encoding, RoPE)


def _plane_scores(settings: Mapping[str, Any], examples: int) -> PlaneScores:
    """A head's planes are scored as the head is."""
    options = _recorded_scores(settings) or {}
    for name in ("examples", "level", "shuffles"):
        options.pop(name, None)
    return PlaneScores(examples=examples, **options)


def _recorded_scores(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options of the run's own scores that are not their defaults, if it recorded any."""
    for probe in settings["evaluate"]["probes"]:
        if probe["name"] == "scores":
            defaults = Scores().to_dict()
            return {key: value for key, value in probe.items() if value != defaults.get(key)}
    return None
