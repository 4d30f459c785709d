"""Positional and symbolic heads in a real language model. After Urrutia et al. (2511.11579)."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import pretrained, report
from jaxattn.studies.claims import Study

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = 4


def conduct(study: Study) -> None:
    model = pretrained.load(MODEL)
    prompts = {
        facts: pretrained.name_colour_prompts(facts, PROMPTS, study.seed) for facts in (16, 32)
    }
    score = partial(jaxattn.score, out=study.folder, progress=study.progress)

    by_blocks = {facts: score(model, prompts[facts]) for facts in prompts}
    for facts, scores in by_blocks.items():
        claim = f"1. Correlation of the two scores over heads, {facts} facts"
        study.check(claim, xr.corr(scores.positional, scores.symbolic), "<=", -0.7)
    study.draw("scores", report.plot_scores(by_blocks[32]))

    trained = score(model, prompts[16], blocks=1)
    control = score(with_random_queries_and_keys(model, study.seed), prompts[16], blocks=1)
    gaps = slow_against_fast(trained)
    study.check("2. Slowest - fastest quarter of planes: symbolic", gaps["symbolic"], ">=", 0.1)
    study.check(
        "2. Slowest - fastest quarter of planes: positional", gaps["positional"], "<=", -0.1
    )
    study.report("2. The same with random queries and keys", slow_against_fast(control))
    study.report("2. The same for the trained model by blocks", slow_against_fast(by_blocks[16]))
    figure, axes = report.panels(1, 2)
    for (title, scores), ax in zip(
        {"trained": trained, "random": control}.items(), axes, strict=True
    ):
        report.plot_frequencies(scores, ax)
        ax.set_title(f"{title} queries and keys")
    study.draw("frequencies", figure)

    size = model.architecture.layers // 3
    for name in ("positional", "symbolic"):
        thirds = by_blocks[32][name].coarsen(layer=size).construct(layer=("third", "within"))
        medians = thirds.median(["within", "head"]).values
        by_layers = {
            f"layers {size * n} to {size * (n + 1) - 1}": value for n, value in enumerate(medians)
        }
        study.report(f"3. Median {name} score, 32 facts", by_layers)

    quarter, probabilities = model.planes // 4, {"no planes": trained.answer_probability.mean()}
    for name, first in {"fastest quarter": 0, "slowest quarter": model.planes - quarter}.items():
        masked = score(
            model, prompts[16], planes=False, masked_planes=range(first, first + quarter)
        )
        probabilities[name] = masked.masked_answer_probability.mean()
    study.report("3. The answer's probability with planes masked, 16 facts", probabilities)


def slow_against_fast(scores: xr.Dataset) -> dict[str, Any]:
    quarter = scores.sizes["plane"] // 4
    planes = scores[["plane_positional", "plane_symbolic"]]
    gap = planes.tail(plane=quarter).mean() - planes.head(plane=quarter).mean()
    return {"positional": gap.plane_positional, "symbolic": gap.plane_symbolic}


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
