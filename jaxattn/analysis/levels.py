"""The levels of a stratum, and when each is learnt."""

from typing import TYPE_CHECKING

from jaxattn.analysis.spans import segment
from jaxattn.errors import InputError, suggest
from jaxattn.heuristics import are_hard
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import EvaluationSet

if TYPE_CHECKING:
    import xarray as xr


def require_stratum(examples: EvaluationSet, stratum: str | None) -> None:
    if stratum is not None and stratum not in examples.strata:
        raise InputError(
            f"by: these examples have no stratum '{stratum}'. "
            f"{suggest(stratum, [*examples.strata, 'null'])}"
        )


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
