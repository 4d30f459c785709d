"""What a page shows that training did not record. It is replayed from stored steps only.

Those are quick to read, and the same on any machine.
"""

import json
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import xarray as xr

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import ChangedCodeError, JaxattnError
from jaxattn.positions import RoPE
from jaxattn.probes import Accuracy, PlaneScores, Probe, Scores
from jaxattn.probes.contract import by_layer
from jaxattn.report.page import contents
from jaxattn.report.page import examples as shown_examples
from jaxattn.runs.run import Run
from jaxattn.runtime.compiling import shapes_of
from jaxattn.settings import EvaluationSchedule

SCORED_EXAMPLES = 32
_MOST_QUERIES = 36
_ENOUGH_FRAMES = 24
_MOST_BOUNDARIES = 128
_ANSWER_VALUES = 10
# These bound the time: the steps replayed over all members, and the weights read for them.
_MOST_FRAMES = 2400
_MOST_WEIGHTS = 400_000_000


def stored_near(stored: Sequence[int], steps: Iterable[int]) -> list[int]:
    """For each of the steps, the last stored one that is not after it."""
    return sorted({stored[max(0, bisect_right(stored, step) - 1)] for step in steps})


def at_boundaries(
    run: Run, boundaries: Mapping[int, Sequence[int]], metrics: xr.Dataset
) -> dict[int, xr.Dataset]:
    """Accuracy and scores where phases begin between evaluations, unless that is at many steps."""
    unseen = {}
    for member, steps in boundaries.items():
        seen = metrics.loss.sel(member=member).dropna("step").step.values
        unseen[member] = set(steps) - set(seen.tolist())
    found = {}
    for member in unseen if sum(map(len, unseen.values())) <= _MOST_BOUNDARIES else ():
        steps = sorted(unseen[member].intersection(run.stored_steps(member)))
        if steps:
            options = _recorded_scores(run.member_settings(member))
            # As training has them, so that its compiled programs are used.
            probes = [Accuracy(per_example=True), *([] if options is None else [Scores(**options)])]
            try:
                results = run.replay(probes, steps, [member]).isel(member=0, drop=True)
            except JaxattnError:  # `replayed` says why.
                continue
            found[member] = results[[name for name in results if name in metrics]]
    return found


def replayed(
    run: Run, timelines: Mapping[int, Timeline], sharing: int, progress: bool
) -> tuple[dict[int, dict[str, Any]], list[str]]:
    """Each member's examples and scores by frequency, and the reasons for any that are missing."""
    alike: dict[str, list[Timeline]] = defaultdict(list)
    for member, timeline in timelines.items():
        alike[_shapes(run.member_settings(member), timeline)].append(timeline)
    details: dict[int, dict[str, Any]] = {}
    reasons = []
    for some in alike.values():
        try:
            details |= _details(run, some, sharing, progress)
        except ChangedCodeError:
            raise
        except JaxattnError as error:
            reasons.append(
                f"Attention is missing for some members: {contents.shortened(error, 400)}"
            )
    return details, list(dict.fromkeys(reasons))[:5]


def _shapes(settings: Mapping[str, Any], timeline: Timeline) -> str:
    model = dict(settings["model"])
    position = model.pop("position") if isinstance(model.get("position"), dict) else {}
    planes = position.get("name"), position.get("planes"), len(position.get("angles") or ())
    shared = [settings[section] for section in ("task", "evaluate", "checkpoint")]
    return json.dumps([model, planes, shared, _end(timeline), timeline.rules.by])


def _end(timeline: Timeline) -> int:
    return (timeline.diverged_step or (timeline.last_step or 0) + 1) - 1


def _details(
    run: Run, timelines: Sequence[Timeline], sharing: int, progress: bool
) -> dict[int, dict[str, Any]]:
    members = [timeline.member for timeline in timelines]
    task = run.member_task(members[0])
    examples = run.member_examples(members[0])
    settings = run.member_settings(members[0])
    stored = sorted(set.intersection(*(set(run.stored_steps(member)) for member in members)))
    schedule = EvaluationSchedule(**{key: settings["evaluate"][key] for key in ("every", "growth")})
    boundaries = {phase.start for timeline in timelines for phase in timeline.phases}
    steps = stored_near(stored, [*schedule.steps(stored[0], _end(timelines[0])), *boundaries])

    model = run.model(steps[0], members[0])
    layers = model.attention_layers()
    activations = shapes_of(lambda: model(examples.as_batch()[:1])).activations
    heads = math.prod(jax.eval_shape(partial(by_layer, site="pattern"), activations).shape[1:3])
    of_planes = 3 * (max(one.geometry.query_key_width for one in layers) // 2 + 2)
    weights = sum(array.size for array in jax.tree.leaves(model.params))
    affordable = max(2, min(_MOST_FRAMES, _MOST_WEIGHTS // weights) // sharing)

    def frames_of(chosen: Mapping[str, shown_examples.Shown], is_whole: bool) -> int:
        keys = [len(one.keys) for one in chosen.values()]
        values = heads * (
            of_planes + sum((count if is_whole else 1) * (count + 1) for count in keys)
        )
        most = contents.DETAIL_VALUES // sharing // (values + _ANSWER_VALUES * len(keys))
        return 0 if is_whole and max(keys) > _MOST_QUERIES else min(most, affordable, len(steps))

    is_causal = all(one.geometry.causal for one in layers)
    every = shown_examples.choose(examples, timelines[0].rules.by, task, is_causal)
    # The richest that leaves enough steps.
    ways = [(every, True), (every, False), (dict(list(every.items())[:1]), False)]
    chosen, is_whole = max(ways, key=lambda way: min(frames_of(*way), _ENOUGH_FRAMES))
    frames = contents.thinned(steps, frames_of(chosen, is_whole), sorted(boundaries))
    if not frames:
        raise JaxattnError("their heads do not fit in the page. Choose fewer with --members.")

    scored = min(SCORED_EXAMPLES, len(examples))
    shown = tuple(chosen.values())
    probes: list[Probe] = [shown_examples.ReadExamples(shown=shown, is_whole=is_whole)]
    is_alike = len({(one.encoding, one.geometry) for one in layers}) == 1
    has_pairs = max(one.query for one in shown) >= 2 and min(one.window or 3 for one in layers) > 2
    if is_alike and has_pairs and isinstance(layers[0].encoding, RoPE):
        # A head's planes are scored as the head is.
        options = _recorded_scores(settings) or {}
        kept = {key: options[key] for key in options.keys() - {"examples", "level", "shuffles"}}
        probes.append(PlaneScores(examples=scored, **kept))
    results = run.replay(probes, frames, members, progress=progress)
    shared = {
        "steps": frames,
        "headAxes": contents.head_axes(results),
        "basis": f"{scored} examples",
    }
    details = {}
    for member in members:
        own = results.sel(member=member)
        details[member] = shared | {
            "planes": contents.planes(own),
            "examples": shown_examples.described(own, chosen, examples, task, is_whole),
        }
    return details


def _recorded_scores(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options of the run's own scores that are not their defaults, if it recorded any."""
    for probe in (one for one in settings["evaluate"]["probes"] if one["name"] == "scores"):
        usual = Scores().to_dict()
        return {key: value for key, value in probe.items() if value != usual.get(key)}
    return None
