"""A labeller says which phase a member is in at each step, from its results there."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxattn.analysis.levels import hard_by_level
from jaxattn.errors import InputError, suggest
from jaxattn.heuristics import are_hard, conflicts
from jaxattn.settings.phases import AUTO, PhaseRules
from jaxattn.store import EvaluationSet

if TYPE_CHECKING:
    import xarray as xr

CHANCE = "chance"
TRANSITION = "transition"
SYSTEMATIC = "systematic"
MEMORISED = "memorised"
HEURISTIC = "heuristic:"  # The heuristic's name follows.

Counts = Float[np.ndarray, "sample example"]  # How often each resampling draws each example.
Labels = Shaped[np.ndarray, "#sample step"]
# It takes one member's results over `step`. One that cannot resample gives a single row.
Labeller = Callable[["xr.Dataset", Counts], Labels]

_NUMBERS_AT_ONCE = 2**23


def labeller_for(
    rules: PhaseRules, examples: EvaluationSet, recorded: Collection[str]
) -> tuple[Labeller, str | None]:
    """The labeller that the rules ask for. Unless it goes by hard examples, also its criterion."""
    metric = examples.metric if rules.metric == AUTO else rules.metric
    if metric not in recorded:
        raise InputError(f"phases.metric: '{metric}' is not recorded. {suggest(metric, recorded)}")
    level = rules.below if rules.above is None else rules.above
    if metric == "accuracy" and level is None:
        return partial(by_hard_examples, rules, examples), None

    rises = rules.below is None
    whose = ""
    baselines = examples.baselines.get("loss", {})
    if level is None and metric.endswith("accuracy"):
        level = rules.systematic
    elif level is None and metric == "loss" and baselines:
        name = min(baselines, key=baselines.__getitem__)
        level = baselines[name]
        rises = False
        whose = f", which is the {name} model's"
    elif level is None:
        raise InputError(f"phases.metric={metric} needs a threshold. Set phases.above or below.")
    criterion = f"a held-out {metric} of at {'least' if rises else 'most'} {level:.4g}{whose}"
    return partial(by_threshold, rules, examples, metric, level, rises), criterion


def by_hard_examples(
    rules: PhaseRules, examples: EvaluationSet, results: "xr.Dataset", counts: Counts
) -> Labels:
    """A member is systematic if it is right where no heuristic is, at its worst level."""
    correct = results.correct.values
    levels = [hard for hard in hard_by_level(examples, rules.by).values() if hard.any()]
    accuracy = share(correct, counts)
    worst = accuracy
    for hard in levels or [are_hard(examples)]:
        worst = np.minimum(worst, share(correct, counts, hard))
    held_out = share(correct, counts, are_hard(examples))
    return _first_that_holds(
        {
            SYSTEMATIC: worst >= rules.systematic,
            **_heuristics_followed(rules, examples, results, counts),
            MEMORISED: _has_memorised(rules, _values(results, "train_accuracy"), held_out),
            CHANCE: accuracy <= examples.chance + rules.chance_margin,
        }
    )


def by_threshold(
    rules: PhaseRules,
    examples: EvaluationSet,
    metric: str,
    level: float,
    rises: bool,
    results: "xr.Dataset",
    counts: Counts,
) -> Labels:
    """A member is systematic if an entry of the metric is at least `level`, or at most that."""
    values = _values(results, metric).reshape(results.sizes["step"], -1)
    is_reached = values >= level if rises else values <= level

    baselines = examples.baselines.get("loss", {})
    if metric == "loss" and len(baselines) > 1:
        is_guessing = _values(results, "loss") >= max(baselines.values())
    elif examples.mask.sum() == len(examples):
        is_guessing = _values(results, "accuracy") <= examples.chance + rules.chance_margin
    else:
        _, answers = np.unique(examples.answer[examples.mask], return_counts=True)
        guessing = answers.max() / answers.sum()
        is_guessing = _values(results, "token_accuracy") <= guessing + rules.chance_margin

    fit = _values(results, "train_token_accuracy")
    return _first_that_holds(
        {
            SYSTEMATIC: is_reached.any(axis=1),
            **_heuristics_followed(rules, examples, results, np.ones_like(counts[:1])),
            MEMORISED: _has_memorised(rules, fit, _values(results, "token_accuracy")),
            CHANCE: is_guessing,
        }
    )


def share(
    flags: Bool[np.ndarray, "step example"],
    counts: Counts,
    within: Bool[np.ndarray, " example"] | None = None,
) -> Float[np.ndarray, "sample step"]:
    """The share of the examples `within` that is flagged, or 0 if none is drawn."""
    if within is not None:
        counts = counts.compress(within, axis=1)
        flags = flags.compress(within, axis=1)
    total = np.maximum(counts.sum(axis=1, keepdims=True, dtype=float), 1)
    # The counts are whole numbers, which float32 sums exactly.
    return np.hstack([counts @ part.T for part in in_parts(flags)]) / total


def in_parts(rows: np.ndarray) -> Iterator[Float[np.ndarray, "row example"]]:
    """A few rows at a time as floats, so that memory stays small with many examples."""
    size = max(1, _NUMBERS_AT_ONCE // max(1, rows.shape[1]))
    for start in range(0, len(rows), size):
        yield rows[start : start + size].astype(np.float32)


def _heuristics_followed(
    rules: PhaseRules, examples: EvaluationSet, results: "xr.Dataset", counts: Counts
) -> dict[str, np.ndarray]:
    if "agrees" not in results:
        return {}
    followed = {}
    for index, name in enumerate(results.heuristic.values.tolist()):
        agreement = share(results.agrees.values[:, index], counts, conflicts(examples, name))
        followed[HEURISTIC + name] = agreement >= rules.heuristic
    return followed


def _has_memorised(rules: PhaseRules, fit: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    return (fit >= rules.systematic) & (held_out <= fit - rules.memorised)


def _values(results: "xr.Dataset", name: str) -> np.ndarray:
    if name not in results:
        return np.full(results.sizes["step"], np.nan)
    return results[name].values


def _first_that_holds(conditions: dict[str, Any]) -> Labels:
    holds = np.broadcast_arrays(*map(np.atleast_2d, conditions.values()))
    return np.select(holds, list(conditions), TRANSITION)
