"""What a page shows that training did not record: scores by frequency, and one example."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxattn.api.run import Run
from jaxattn.errors import ChangedCodeError, JaxattnError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes import Labelled, PlaneScores, Probe
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.contract import Measurements, by_layer
from jaxattn.report.page import contents
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.tasks import Task
from jaxattn.training.compiling import shapes_of

SCORED_EXAMPLES = 32
_MOST_QUERIES = 36
_MOST_ANSWERS = 40
# These bound the time: the steps replayed over all members, and the weights read for them.
_MOST_FRAMES, _MOST_WEIGHTS = 2400, 400_000_000


class _OneExample(Probe):
    """The attention of the last `queries` positions up to `query`, and the model's answer."""

    index: int
    query: int
    queries: int

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        example, end = examples[self.index : self.index + 1], self.query + 1
        logits, activations = model(example)
        pattern = by_layer(activations, "pattern")[0, :, :, :end, :end]
        logits = logits[:, -example.answer.shape[1] :]
        is_real = example.answer.dtype.kind == "f"
        return {
            "attention": Labelled(
                pattern[..., -self.queries :, -contents.MOST_KEYS :],
                ["layer", "head", "query", "key"],
            ),
            "said": Labelled(logits[0, :, 0] if is_real else logits[0].argmax(-1), ["place"]),
            "sureness": jnp.prod(jax.nn.softmax(logits).max(axis=-1), where=example.mask),
            "is_right": gives_answer(task, logits, example.answer, example)[0].astype(jnp.float32),
        }


def replayed(
    run: Run, steps: Mapping[int, Sequence[int]], progress: bool
) -> tuple[dict[int, dict[str, Any]], list[str]]:
    """Each member's detail, near some of its `steps`, and the reasons for any that is missing."""
    alike: dict[str, list[int]] = defaultdict(list)
    for member in steps:
        alike[_shapes(run.member_settings(member), steps[member])].append(member)
    details: dict[int, dict[str, Any]] = {}
    reasons = []
    for members in alike.values():
        try:
            details |= _details(run, members, steps[members[0]], len(steps), progress)
        except ChangedCodeError:
            raise
        except JaxattnError as error:
            reasons.append(
                f"Attention is missing for some members: {contents.shortened(error, 400)}"
            )
    return details, list(dict.fromkeys(reasons))[:5]


def _shapes(settings: Mapping[str, Any], steps: Sequence[int]) -> str:
    model = dict(settings["model"])
    position = model.pop("position") if isinstance(model.get("position"), dict) else {}
    planes = position.get("name"), position.get("planes"), len(position.get("angles") or ())
    shared = [settings[section] for section in ("task", "evaluate", "checkpoint")]
    return json.dumps([model, planes, shared, steps])


def _details(
    run: Run, members: list[int], steps: Sequence[int], sharing: int, progress: bool
) -> dict[int, dict[str, Any]]:
    task, examples = run.member_task(members[0]), run.member_examples(members[0])
    settings, index = run.member_settings(members[0]), _telling_example(examples)
    answers = np.flatnonzero(examples.mask[index])
    query = int(examples.tokens.shape[1] - examples.mask.shape[1] + answers[-1])
    keys = min(query + 1, contents.MOST_KEYS)

    # Stored steps only, which are quick to read and the same on any machine.
    every = settings["checkpoint"]["every"]
    stored = sorted({max(step // every * every, run.steps[0]) for step in steps})
    if steps[-1] == settings["train"]["steps"]:
        stored = sorted({*stored, steps[-1]})
    model, budget = run.model(stored[0], members[0]), contents.DETAIL_VALUES // sharing
    layers, activations = (
        model.attention_layers(),
        shapes_of(lambda: model(examples.as_batch()[:1])).activations,
    )
    heads = math.prod(jax.eval_shape(partial(by_layer, site="pattern"), activations).shape[1:3])
    features = max((attention.geometry.query_key_width for attention in layers), default=0)
    per_head = 3 * (features // 2 + 2) + keys + 1
    queries = keys if keys <= _MOST_QUERIES and 24 * heads * (per_head + keys**2) <= budget else 1
    frame_values = heads * (per_head + (queries - 1) * (keys + 1)) + _MOST_ANSWERS

    weights = sum(array.size for array in jax.tree.leaves(model.params))
    affordable = max(2, min(_MOST_FRAMES, _MOST_WEIGHTS // weights) // sharing)
    if not (frames := contents.spread(stored, min(affordable, budget // frame_values))):
        raise JaxattnError("their heads do not fit in the page. Choose fewer with --members.")

    scored = min(SCORED_EXAMPLES, len(examples))
    probes: list[Probe] = [_OneExample(index=index, query=query, queries=queries)]
    is_alike = len({(one.encoding, one.geometry) for one in layers}) == 1
    if is_alike and query >= 2 and min(one.window or 3 for one in layers) > 2:
        probes.append(PlaneScores(examples=scored, **_as_recorded(settings)))
    results = run.replay(probes, frames, members, progress=progress)
    words = [" ".join(task.vocabulary[p] for p in np.atleast_1d(t)) for t in examples.tokens[index]]
    shared = {
        "steps": frames,
        "headAxes": contents.head_axes(results),
        "text": contents.shortened(examples[index], 600),
        "tokens": [contents.shortened(word, 16) for word in words[query + 1 - keys : query + 1]],
        "firstKey": query + 1 - keys,
        "basis": f"the first {scored} examples",
    }
    outputs = None if examples.answer.dtype.kind == "f" else task.outputs
    return {
        member: shared | _own(results.sel(member=member), answers, outputs) for member in members
    }


def _as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the run's own scores, so that a head's planes are scored as the head is."""
    recorded = (probe for probe in settings["evaluate"]["probes"] if probe["name"] == "scores")
    options: dict[str, Any] = next(recorded, {})
    return {
        key: options[key] for key in options if key not in ("name", "examples", "level", "shuffles")
    }


def _telling_example(examples: EvaluationSet) -> int:
    """The first that no shortcut solves."""
    wrong = [
        ((one != examples.answer) & examples.mask).any(1) for one in examples.heuristics.values()
    ]
    is_hard = np.all([np.ones(len(examples), bool), *wrong], axis=0)
    return int(np.argmax(is_hard))


def _own(results: xr.Dataset, answers: np.ndarray, outputs: Sequence[str] | None) -> dict[str, Any]:
    def answer(said: np.ndarray, sureness: float, is_right: float) -> str:
        if np.isnan(sureness):
            return "none, as its outputs overflow"
        words = [outputs[int(one)] if outputs else f"{one:.3g}" for one in said[answers]]
        verdict = ("right" if is_right else "wrong") + f", {sureness:.0%} sure" * bool(outputs)
        return f"{contents.shortened(' '.join(words), _MOST_ANSWERS * 4)} ({verdict})"

    rows = (results[name].values for name in ("said", "sureness", "is_right"))
    return {
        "attention": contents.by_head(results.attention),
        "answers": list(map(answer, *rows)),
        "planes": contents.planes(results),
    }
