"""The levels of a stratum: which examples are hard at each, and when each is learnt."""

import numpy as np
from jaxtyping import Bool, Float

from jaxattn.analysis.segments import held_segments
from jaxattn.errors import InputError, suggest
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import EvaluationSet, Table


def hard_by_level(
    examples: EvaluationSet, evaluations: Table, stratum: str | None
) -> dict[int, np.ndarray]:
    if stratum is None:
        return {}
    if stratum not in examples.strata:
        raise InputError(
            f"by: these examples have no stratum '{stratum}'. "
            f"{suggest(stratum, [*examples.strata, 'null'])}"
        )
    ((_, levels),) = evaluations.axes[f"accuracy_by_{stratum}"]
    return dict(zip(levels, examples.hard_by_level(stratum, levels), strict=True))


def learnt_at(
    evaluations: Table, stratum: str, rules: PhaseRules, hard_of: EvaluationSet | None = None
) -> dict[int, int | None]:
    """When each level is learnt: on all its examples, or on the hard ones of a set."""
    name = f"accuracy_by_{stratum}"
    ((_, levels),) = evaluations.axes[name]
    accuracies = evaluations.values[name]
    if hard_of is not None:
        sets = hard_of.hard_by_level(stratum, levels)
        accuracies = shares_within(evaluations.values["correct"], sets)
    learnt: dict[int, int | None] = dict.fromkeys(levels)
    for level, accuracy in zip(levels, accuracies[:, 0].T, strict=True):
        labels = (accuracy >= rules.systematic).tolist()
        for is_learnt, index in held_segments(labels, rules.hold, between=False)[-1:]:
            learnt[level] = int(evaluations.steps[index]) if is_learnt else None
    return learnt


def shares_within(
    flags: Bool[np.ndarray, "*axes example"], sets: Bool[np.ndarray, "set example"]
) -> Float[np.ndarray, "*axes set"]:
    """The share of each set of examples that is flagged, or NaN for an empty set."""
    counted = np.float32(sets)
    with np.errstate(invalid="ignore"):
        return flags @ counted.T / counted.sum(axis=1)
