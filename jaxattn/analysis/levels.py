"""The levels of a stratum, and when each is learnt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxattn.analysis.spans import segment
from jaxattn.analysis.timeline import LevelAccuracy
from jaxattn.errors import InputError, suggest
from jaxattn.heuristics import are_hard, at_every_answer
from jaxattn.settings.phases import PhaseRules
from jaxattn.store import EvaluationSet
from jaxattn.store.evaluation_sets import MOST_CATEGORIES

if TYPE_CHECKING:
    import xarray as xr


def require_stratum(examples: EvaluationSet, stratum: str | None) -> None:
    if stratum is not None and stratum not in examples.strata:
        raise InputError(
            f"by: these examples have no stratum '{stratum}'. "
            f"{suggest(stratum, [*examples.strata, 'null'])}"
        )


def with_level_names(results: "xr.Dataset", names: Mapping[str, Sequence[str]]) -> "xr.Dataset":
    """A stratum that a file wrote as text has its names in the coordinate `<stratum>_name`."""
    for stratum in names.keys() & results.dims:
        in_order = [names[stratum][level] for level in results[stratum].values]
        results = results.assign_coords({f"{stratum}_name": (stratum, in_order)})
    return results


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


def last_by_level(results: "xr.Dataset", examples: EvaluationSet) -> list[LevelAccuracy]:
    """A file's accuracy at the last of the `results`, by its strata and its other columns."""
    if not examples.counts:
        return []
    correct = results.correct.values[-1]
    shortcuts = [
        at_every_answer(guess == examples.answer, examples.mask)
        for guess in examples.heuristics.values()
    ]
    found = []
    for stratum, level_of in {**examples.strata, **examples.categories}.items():
        for level, is_within in _ranges(np.asarray(level_of)).items():
            shares = [is_right[is_within].mean() for is_right in shortcuts]
            accuracy = LevelAccuracy(
                stratum=stratum,
                level=level,
                examples=int(is_within.sum()),
                accuracy=float(correct[is_within].mean()),
                baseline=float(max([*shares, examples.chance])),
            )
            found.append(accuracy)
    return found


def _ranges(level_of: np.ndarray) -> dict[str, Bool[np.ndarray, " example"]]:
    """The examples at each level. Of too many levels, neighbours are taken together."""
    levels = np.unique(level_of)
    ranges = {}
    for part in np.array_split(levels, min(len(levels), MOST_CATEGORIES)):
        name = str(part[0]) if len(part) == 1 else f"{part[0]} to {part[-1]}"
        ranges[name] = np.isin(level_of, part)
    return ranges
