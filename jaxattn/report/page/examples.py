"""The few examples that a page shows, by difficulty, and the probe that reads them."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes import Labelled, Probe
from jaxattn.probes.behaviour import gives_tokens
from jaxattn.probes.contract import Measurements, by_layer
from jaxattn.probes.writing import as_text, write
from jaxattn.report.page import contents
from jaxattn.store import EvaluationSet
from jaxattn.tasks import Task
from jaxattn.tasks.feeding import fed_parts

_MOST_LEVELS = 4
_OVERFLOW = "nothing, as its outputs overflow"
_MOST_ANSWERS = 24  # Of more that are not written in turn, only the last is shown.


class Shown(NamedTuple):
    """An example's place in the set, its answer's position, and the end of what that can see."""

    example: int
    query: int
    end: int

    @property
    def keys(self) -> range:
        """The positions that the page shows, which include the answer's."""
        start = max(0, min(self.end - contents.MOST_KEYS, self.query))
        return range(start, min(self.end, start + contents.MOST_KEYS))


def choose(
    examples: EvaluationSet, by: str | None, task: Task, is_causal: bool
) -> dict[str, Shown]:
    """Choose and name a hard example of each level, hardest first, and one for a shortcut."""
    is_hard = np.asarray(examples.as_batch().are_hard())
    prefix = "hard, " if examples.heuristics else ""
    candidates = {}
    if by:
        levels = np.unique(examples.strata[by][is_hard]).tolist()
        for level in reversed(contents.spread(levels, _MOST_LEVELS)):
            candidates[f"{prefix}{examples.name_level(by, level)}"] = is_hard & (
                examples.strata[by] == level
            )
    else:
        rank = np.cumsum(is_hard)
        for number in (1, 2, 3):
            candidates[f"{prefix}example {number}"] = is_hard & (rank == number)
    candidates["one that a shortcut solves"] = ~is_hard
    return {
        name: _locate(examples, int(np.argmax(is_candidate)), task, is_causal)
        for name, is_candidate in candidates.items()
        if is_candidate.any()
    }


def _locate(examples: EvaluationSet, index: int, task: Task, is_causal: bool) -> Shown:
    tokens = examples.tokens[index]
    mask = examples.mask[index]
    query = len(tokens) - len(mask) + int(np.flatnonzero(mask)[-1])
    last = query
    if not is_causal:
        is_real = (tokens != task.padding_token).reshape(len(tokens), -1).any(axis=1)
        last = max(query, int(np.flatnonzero(is_real)[-1]))
    return Shown(example=index, query=query, end=last + 1)


class ReadExamples(Probe):
    """Each shown example's answer, and its attention: from every position, or from the answer's."""

    shown: tuple[tuple[int, int, int], ...]
    is_whole: bool
    writes: bool  # Whether each token of an answer is fed back.
    _is_slight: ClassVar[bool] = True

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        chosen = [Shown._make(fields) for fields in self.shown]
        batch = examples[np.array([shown.example for shown in chosen])]
        logits, activations = model(batch)
        patterns = by_layer(activations, "pattern")
        logits = logits[:, -batch.answer.shape[1] :]
        is_regression = batch.answer.dtype.kind == "f"
        answers = {
            "said": logits[..., 0] if is_regression else logits.argmax(-1),
            "sureness": jax.nn.softmax(logits).max(axis=-1),
            "is_right": gives_tokens(task, logits, batch.answer).astype(jnp.float32),
        }
        results = {name: Labelled(values, ["shown", "place"]) for name, values in answers.items()}
        if self.writes:
            written, probability = write(model, task, batch, fed_parts(task, examples))
            results["written"] = Labelled(written, ["shown", "written_place"])
            results["written_probability"] = Labelled(probability, ["shown"])
        for index, shown in enumerate(chosen):
            keys = slice(shown.keys.start, shown.keys.stop)
            queries = keys if self.is_whole else slice(shown.query, shown.query + 1)
            dims = ["layer", "head", f"query_{index}", f"key_{index}"]
            results[f"attention_{index}"] = Labelled(patterns[index, :, :, queries, keys], dims)
        return results


def described(
    results: xr.Dataset,
    chosen: dict[str, Shown],
    examples: EvaluationSet,
    task: Task,
    is_whole: bool,
) -> list[dict[str, Any]]:
    """Return one member's results of `ReadExamples`, as the page's script takes them."""
    outputs = None if examples.answer.dtype.kind == "f" else task.outputs
    entries = []
    for index, (name, shown) in enumerate(chosen.items()):
        places = np.flatnonzero(examples.mask[shown.example])
        heading = "the example, and its right answer"
        if len(places) > _MOST_ANSWERS and "written" not in results:
            places = places[-1:]
            heading = "the example, whose last token is asked for"
        said = results.said.values[:, index, places]
        sureness = results.sureness.values[:, index, places]
        is_right = results.is_right.values[:, index, places]
        answers = [
            _answer(said[step], sureness[step], is_right[step], outputs)
            for step in range(len(said))
        ]
        if "written" in results:
            answers = _written_answers(results.isel(shown=index), is_right.all(axis=1), task)
        tokens = examples.tokens[shown.example]
        entries.append(
            {
                "name": name,
                "heading": heading,
                "text": contents.shortened(examples[shown.example], 600),
                "tokens": [_token_text(tokens[key], task) for key in shown.keys],
                "firstKey": shown.keys.start,
                "row": shown.query - shown.keys.start if is_whole else 0,
                "attention": contents.by_head(results[f"attention_{index}"]),
                "answers": answers,
            }
        )
    return entries


def _written_answers(results: xr.Dataset, is_right: np.ndarray, task: Task) -> list[str]:
    answers = []
    for step, probability in enumerate(results.written_probability.values):
        text = contents.shortened(as_text(task, results.written.values[step]), 400)
        verdict = "right" if is_right[step] else "wrong"
        answers.append(
            _OVERFLOW if np.isnan(probability) else f"{text} ({verdict}, {probability:.0%} sure)"
        )
    return answers


def _token_text(token: np.ndarray, task: Task) -> str:
    text = " ".join(task.vocabulary[part] for part in np.atleast_1d(token))
    return contents.shortened(text, 16)


def _answer(
    said: np.ndarray, sureness: np.ndarray, is_right: np.ndarray, outputs: Sequence[str] | None
) -> str:
    """Put one step's answer in words. A task without `outputs` answers with real numbers."""
    if np.isnan(sureness).any():
        return _OVERFLOW
    verdict = "right" if is_right.all() else "wrong"
    if outputs:
        words = [outputs[int(token)] for token in said]
        verdict += f", {sureness.prod():.0%} sure"
    else:
        words = [f"{number:.3g}" for number in said]
    text = " ".join(word if word.strip() else repr(word) for word in words)
    return f"{contents.shortened(text)} ({verdict})"
