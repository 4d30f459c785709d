"""The levels of a stratum: which examples are hard at each, and when each is learnt."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxattn.analysis.spans import segment
from jaxattn.errors import InputError, suggest
from jaxattn.heuristics import are_hard
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import EvaluationSet

if TYPE_CHECKING:
    import xarray as xr


def hard_by_level(
    examples: EvaluationSet, stratum: str | None
) -> dict[int, Bool[np.ndarray, " example"]]:
    if stratum is None:
        return {}
    if stratum not in examples.strata:
        raise InputError(
            f"by: these examples have no stratum '{stratum}'. "
            f"{suggest(stratum, [*examples.strata, 'null'])}"
        )
    levels = examples.strata[stratum]
    is_hard = are_hard(examples)
    return {level: is_hard & (levels == level) for level in np.unique(levels).tolist()}


def learnt_at(
    results: "xr.Dataset", examples: EvaluationSet, stratum: str, rules: PhaseRules, hard: bool
) -> dict[int, int | None]:
    """The evaluation from which each level stays learnt: on all its examples, or the `hard`."""
    learnt: dict[int, int | None] = dict.fromkeys(results[stratum].values.tolist())
    for level in learnt:
        within = examples.strata[stratum] == level
        if hard:
            within &= are_hard(examples)
        if not within.any():
            continue
        accuracy = results.correct.values[:, within].mean(axis=1)
        spans = segment((accuracy >= rules.systematic).tolist(), rules.hold, between=False)
        if spans and spans[-1].label:
            learnt[level] = int(results.step[spans[-1].first])
    return learnt
