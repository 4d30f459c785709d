"""The few examples that a page shows, by difficulty, and the probe that reads them."""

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
from jaxattn.report.page import contents
from jaxattn.store import EvaluationSet
from jaxattn.tasks import Task

_MOST_LEVELS = 4
_MOST_ANSWERS = 24  # Of a longer answer, as in running text, only the last token is shown.


class Shown(NamedTuple):
    """An example's place in the set, its answer's position, and the end of what that can see."""

    example: int
    query: int
    end: int

    @property
    def keys(self) -> range:
        start = max(0, min(self.end - contents.MOST_KEYS, self.query))
        return range(start, min(self.end, start + contents.MOST_KEYS))


def choose(
    examples: EvaluationSet, by: str | None, task: Task, is_causal: bool
) -> dict[str, Shown]:
    """By name: a hard example of each level, from the hardest, and one that a shortcut solves."""
    is_hard = np.asarray(examples.as_batch().are_hard())
    hard = "hard, " if examples.heuristics else ""
    if by:
        levels = np.unique(examples.strata[by][is_hard]).tolist()
        chosen = contents.spread(levels, _MOST_LEVELS)[::-1]
        kinds = {f"{hard}{by} {one}": is_hard & (examples.strata[by] == one) for one in chosen}
    else:
        rank = np.cumsum(is_hard) * is_hard
        kinds = {f"{hard}example {count}": rank == count for count in (1, 2, 3)}
    kinds["one that a shortcut solves"] = ~is_hard

    def shown(index: int) -> Shown:
        tokens = examples.tokens[index]
        mask = examples.mask[index]
        query = len(tokens) - len(mask) + int(np.flatnonzero(mask)[-1])
        is_real = (tokens != task.padding_token).reshape(len(tokens), -1).any(axis=1)
        last = query if is_causal else max(query, int(np.flatnonzero(is_real)[-1]))
        return Shown(index, query, last + 1)

    return {name: shown(int(np.argmax(among))) for name, among in kinds.items() if among.any()}


class ReadExamples(Probe):
    """Each shown example's answer, and its attention: from every position, or from the answer's."""

    shown: tuple[tuple[int, int, int], ...]
    is_whole: bool
    _is_slight: ClassVar[bool] = True

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        shown = [Shown(*one) for one in self.shown]
        batch = examples[np.array([one.example for one in shown])]
        logits, activations = model(batch)
        patterns = by_layer(activations, "pattern")
        logits = logits[:, -batch.answer.shape[1] :]
        is_real = batch.answer.dtype.kind == "f"
        found = {
            "said": logits[..., 0] if is_real else logits.argmax(-1),
            "sureness": jax.nn.softmax(logits).max(axis=-1),
            "is_right": gives_tokens(task, logits, batch.answer).astype(jnp.float32),
        }
        results = {name: Labelled(values, ["shown", "place"]) for name, values in found.items()}
        for at, one in enumerate(shown):
            keys = slice(one.keys.start, one.keys.stop)
            rows = keys if self.is_whole else slice(one.query, one.query + 1)
            dims = ["layer", "head", f"query_{at}", f"key_{at}"]
            results[f"attention_{at}"] = Labelled(patterns[at, :, :, rows, keys], dims)
        return results


def described(
    results: xr.Dataset,
    chosen: dict[str, Shown],
    examples: EvaluationSet,
    task: Task,
    is_whole: bool,
) -> list[dict[str, Any]]:
    """One member's results of `ReadExamples`, as the page's script takes them."""
    outputs = None if examples.answer.dtype.kind == "f" else task.outputs

    def answer(said: np.ndarray, sureness: np.ndarray, is_right: np.ndarray) -> str:
        if np.isnan(sureness).any():
            return "nothing, as its outputs overflow"
        words = [outputs[int(one)] if outputs else f"{one:.3g}" for one in said]
        text = " ".join(word if word.strip() else repr(word) for word in words)
        verdict = "right" if is_right.all() else "wrong"
        if outputs:
            verdict += f", {sureness.prod():.0%} sure"
        return f"{contents.shortened(text)} ({verdict})"

    found = []
    for at, (name, one) in enumerate(chosen.items()):
        places = np.flatnonzero(examples.mask[one.example])
        is_long = len(places) > _MOST_ANSWERS
        places = places[-1:] if is_long else places
        rows = (results[key].values[:, at, places] for key in ("said", "sureness", "is_right"))
        tokens = (np.atleast_1d(examples.tokens[one.example, key]) for key in one.keys)
        words = (" ".join(task.vocabulary[part] for part in token) for token in tokens)
        found.append(
            {
                "name": name,
                "heading": "the example"
                + (", whose last token is asked for" if is_long else ", and its right answer"),
                "text": contents.shortened(examples[one.example], 600),
                "tokens": [contents.shortened(word, 16) for word in words],
                "firstKey": one.keys.start,
                "row": one.query - one.keys.start if is_whole else 0,
                "attention": contents.by_head(results[f"attention_{at}"]),
                "answers": list(map(answer, *rows)),
            }
        )
    return found
