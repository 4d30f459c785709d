"""Positional and symbolic heads in a real language model. After Urrutia et al. (2511.11579)."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import pretrained, report
from jaxattn.pretrained.prompts import COLOURS, first_names
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = 4
EASY_PROMPTS = 24
FACTS = 4
SHOTS = 3  # Of an easy prompt.


def conduct(study: Study) -> None:
    model = pretrained.load(MODEL)
    prompts = {
        facts: pretrained.name_colour_prompts(facts, PROMPTS, study.seed) for facts in (16, 32)
    }
    # One shuffle, since a mean over several would be less noisy than the model's measured scores.
    score = partial(jaxattn.score, out=study.folder, progress=study.progress, shuffles=1)
    by_blocks = {facts: score(model, prompts[facts], planes=facts == 16) for facts in prompts}
    scrambled = score(with_random_queries_and_keys(model, study.seed), prompts[16], planes=False)
    anticorrelation(study.on(Finding.ANTICORRELATION), by_blocks, scrambled)
    by_tokens = score(model, prompts[16], blocks=1)
    planes(study.on(Finding.SLOW_PLANES), by_tokens, by_blocks[16])
    masked_planes(study.on(Finding.SLOW_PLANES), model, partial(score, planes=False, shuffles=0))
    study.draw("scores", report.plot_scores(by_blocks[16]))


def and_shuffled(measure: Callable[[xr.Dataset], Any], scores: xr.Dataset) -> tuple[Any, dict]:
    """Return a figure of the scores, and as its control the same of the shuffled scores."""
    shuffled = {
        name.removesuffix("_shuffled"): scores[name]
        for name in map(str, scores)
        if name.endswith("_shuffled")
    }
    return measure(scores), {"shuffled": measure(xr.Dataset(shuffled))}


def anticorrelation(study: Study, by_facts: dict[int, xr.Dataset], scrambled: xr.Dataset) -> None:
    def correlation(scores: xr.Dataset) -> xr.DataArray:
        return xr.corr(scores.positional, scores.symbolic)

    def margin(scores: xr.Dataset) -> xr.DataArray:
        measured, control = and_shuffled(correlation, scores)
        return measured - control["shuffled"]

    for facts, scores in by_facts.items():
        claim = f"1. Correlation of the two scores over heads, {facts} facts"
        measured, control = and_shuffled(correlation, scores)
        study.check(claim, measured, "<=", -0.7, control)
    claim = "1. That correlation - the shuffled heads', 16 facts"
    study.check(claim, margin(by_facts[16]), "<=", -0.1, {"a scrambled model": margin(scrambled)})


def planes(study: Study, by_tokens: xr.Dataset, by_blocks: xr.Dataset) -> None:
    quarter = by_tokens.sizes["plane"] // 4

    def slow_minus_fast(name: str, scores: xr.Dataset) -> xr.DataArray:
        values = scores[f"plane_{name}"]
        return values.tail(plane=quarter).mean() - values.head(plane=quarter).mean()

    def use_by_kind(scores: xr.Dataset) -> xr.DataArray:
        lean = scores.positional - scores.symbolic
        slow = scores.plane_share.tail(plane=2 * quarter).sum("plane")
        low, high = lean.quantile([0.25, 0.75]).values
        return slow.where(lean <= low).mean() - slow.where(lean >= high).mean()

    claim = "2. Slowest - fastest quarter of planes"
    gap, control = and_shuffled(partial(slow_minus_fast, "symbolic"), by_tokens)
    study.check(f"{claim}: symbolic", gap, ">=", 0.1, control)
    gap, control = and_shuffled(partial(slow_minus_fast, "positional"), by_tokens)
    study.check(f"{claim}: positional", gap, "<=", -0.1, control)
    for swapped, scores in {"tokens": by_tokens, "sentences": by_blocks}.items():
        gap, control = and_shuffled(use_by_kind, scores)
        claim = f"2. Slow planes' share of the logit, symbolic - positional heads, by {swapped}"
        study.check(claim, gap, ">=", 0.1, control)
    study.draw("frequencies", report.plot_frequencies(by_tokens))


def masked_planes(study: Study, model: pretrained.LanguageModel, score: Callable) -> None:
    quarter = model.planes // 4
    prompts = easy_prompts(model, study.seed)
    probabilities = {}
    masks = {
        "fastest quarter": range(quarter),
        "slowest quarter": range(model.planes - quarter, model.planes),
    }
    for name, mask in masks.items():
        masked = score(model, prompts, blocks="sentence", masked_planes=mask)
        probabilities[name] = masked.masked_answer_probability.mean()
    claim = "2. The answer's probability with planes masked, on easy prompts"
    study.report(claim, probabilities, {"none masked": masked.answer_probability.mean()})


def easy_prompts(model: pretrained.LanguageModel, seed: int) -> list[pretrained.Prompt]:
    """Write prompts of a few solved examples and one to solve. One-token names fix their length."""
    draws = random.Random(seed)
    encode = partial(model.tokenizer.encode, add_special_tokens=False)
    names = [name for name in first_names() if len(encode(f" {name}").ids) == 1]
    prompts = []
    for _ in range(EASY_PROMPTS):
        people = draws.sample(names, FACTS * (SHOTS + 1))
        text = ""
        answer = ""
        for start in range(0, len(people), FACTS):
            colours = draws.sample(COLOURS, FACTS)
            likes = dict(zip(people[start : start + FACTS], colours, strict=True))
            asked = draws.choice(list(likes))
            if start:
                text += f"{answer}.\n"
            for person, colour in likes.items():
                text += f" {person} likes {colour}."
            text += f" So {asked} likes"
            answer = f" {likes[asked]}"
        prompts.append(pretrained.Prompt(text, answer))
    return prompts


def with_random_queries_and_keys(
    model: pretrained.LanguageModel, seed: int
) -> pretrained.LanguageModel:
    """Shuffling a matrix's entries keeps their sizes and loses what was learnt."""
    draws = np.random.default_rng(seed)

    def shuffled(path: tuple, array: Any) -> Any:
        if path[-2].key not in ("query", "key"):
            return array
        return draws.permutation(np.ravel(array)).reshape(array.shape)

    params = jax.tree.map_with_path(shuffled, model.model.params)
    return replace(model, model=model.model.with_params(params))
