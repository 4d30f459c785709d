"""A labeller says which phase a member is in at each step, from its results there."""

import operator
from collections.abc import Callable, Collection, Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped

from jaxattn.analysis.evidence import ENOUGH, Counts, Evidence, Results, each_once
from jaxattn.errors import InputError, suggest
from jaxattn.settings.phases import AUTO
from jaxattn.store import EvaluationSet
from jaxattn.store.evaluation_sets import HELD_OUT

if TYPE_CHECKING:
    import xarray as xr

CHANCE = "chance"
TRANSITION = "transition"
SYSTEMATIC = "systematic"
MEMORISED = "memorised"
NARROW = "narrow"
UNDECIDED = "undecided"
HEURISTIC = "heuristic:"  # The heuristic's name follows.

Labels = Shaped[np.ndarray, "#sample step"]
Labeller = Callable[[Results, Counts], Labels]  # One that cannot resample gives a single row.
Conditions = list[tuple[str, Any]]  # Each label with where it holds. The first that holds counts.

_NARROW_GAP = 0.1
_FOLLOWED_OF_TWO = 0.7


def labeller_for(evidence: Evidence, recorded: Collection[str]) -> tuple[Labeller, str | None]:
    """The labeller that the rules ask for. Unless it goes by hard examples, also its criterion."""
    rules = evidence.rules
    metric = evidence.metric
    if metric not in recorded:
        raise InputError(f"phases.metric: '{metric}' is not recorded. {suggest(metric, recorded)}")
    level = rules.below if rules.above is None else rules.above
    ideal = evidence.held_out.ideal_strategy
    if level is None and ideal and rules.metric == AUTO and "strategy_weight" in recorded:
        criterion = f"answers that are over half the strategy {ideal}"
        return partial(by_strategy, evidence), criterion
    has_counts = not evidence.is_by_token or "tokens_right" in recorded
    if level is None and metric in ("accuracy", "token_accuracy") and has_counts:
        return partial(by_hard_examples, evidence), None

    rises = rules.below is None
    whose = ""
    baselines = evidence.held_out.baselines.get("loss", {})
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
    return partial(by_threshold, evidence, level, rises), criterion


def by_hard_examples(evidence: Evidence, results: Results, counts: Counts) -> Labels:
    """A member is systematic if it is right where no heuristic is, in every set and level."""
    tests = [*evidence.overall_tests, *evidence.hard_tests]
    shares = [test.share(results, counts) for test in tests]
    # A resampling may draw none of a few examples, and their share is then NaN.
    fails = [share < evidence.bar(test) for test, share in zip(tests, shares, strict=True)]
    conditions: Conditions = [(UNDECIDED if evidence.doubt else SYSTEMATIC, ~_any(fails))]
    conditions += _heuristics_followed(evidence, results, counts)
    if evidence.hard_count < ENOUGH:
        conditions.append((UNDECIDED, ~_any(fails[: len(evidence.overall_tests)])))

    if evidence.fresh.count >= ENOUGH:
        fresh = evidence.fresh.share(results, counts)
        fails_fresh = [fresh < evidence.rules.systematic]
        falls_short = []
        for test, share, has_failed in zip(tests, shares, fails, strict=True):
            if test.is_fresh:
                fails_fresh.append(has_failed)
            else:
                is_clear = share < evidence.clearly_below(test)
                falls_short.append(is_clear & (share <= fresh - _NARROW_GAP))
        conditions.append((NARROW, ~_any(fails_fresh) & _any(falls_short)))
    conditions += _memorised(evidence, results, counts)
    conditions.append((CHANCE, _is_guessing(evidence, results)))
    is_reachable = evidence.ceiling >= evidence.rules.systematic
    return _first_that_holds(conditions, TRANSITION if is_reachable else UNDECIDED)


def by_strategy(evidence: Evidence, results: Results, counts: Counts) -> Labels:
    """A member is systematic if the ideal strategy has most of the weight, in every set."""
    ideal = evidence.held_out.ideal_strategy
    holds = {
        examples.name: _strategies_followed(evidence, results[examples.name])[ideal]
        for examples in evidence.samples
    }
    conditions = _solved_or_narrow(evidence, holds)
    conditions += _strategy_conditions(evidence, results)
    is_unexplained = _values(results[HELD_OUT], "strategy_residual") > evidence.rules.residual
    conditions.append((CHANCE, is_unexplained & _is_guessing(evidence, results)))
    return _first_that_holds(conditions, TRANSITION)


def by_threshold(
    evidence: Evidence, level: float, rises: bool, results: Results, counts: Counts
) -> Labels:
    """A member is systematic if an entry of the metric is at least `level`, or at most that."""
    holds: dict[str, Any] = {}
    for examples in [evidence.held_out, *evidence.samples]:
        own = results[examples.name]
        if evidence.metric in own:
            values = own[evidence.metric].values.reshape(own.sizes["step"], -1)
            holds[examples.name] = (values >= level if rises else values <= level).any(axis=1)
    once = each_once(results)
    conditions = _solved_or_narrow(evidence, holds)
    if not evidence.is_by_token or "tokens_right" in results[HELD_OUT]:
        conditions += _heuristics_followed(evidence, results, once)
        conditions += _memorised(evidence, results, once)

    baselines = evidence.held_out.baselines.get("loss", {})
    if evidence.metric == "loss" and len(baselines) > 1:
        is_guessing = _values(results[HELD_OUT], "loss") >= max(baselines.values())
    else:
        is_guessing = _is_guessing(evidence, results)
    return _first_that_holds([*conditions, (CHANCE, is_guessing)], TRANSITION)


def _solved_or_narrow(evidence: Evidence, holds: dict[str, np.ndarray]) -> Conditions:
    """`holds` says for each set where the criterion is met."""
    solved = UNDECIDED if evidence.untested else SYSTEMATIC
    conditions: Conditions = [(solved, ~_any(~one for one in holds.values()))]
    fresh = [one.name for one in evidence.samples if one.role == "fresh" and one.name in holds]
    if fresh:
        conditions.append((NARROW, ~_any(~holds[name] for name in fresh)))
    return conditions


def _heuristics_followed(evidence: Evidence, results: Results, counts: Counts) -> Conditions:
    conditions = _strategy_conditions(evidence, results)
    examples = evidence.held_out
    has_two_answers = len(np.unique(examples.answer[examples.mask])) == 2
    is_one_choice = evidence.is_by_token or not examples.has_sequences
    joint = [one.name for one in evidence.sets if one.role == "rule" and len(one.heuristics) > 1]
    for name, wrong in evidence.heuristics.items():
        agreement = wrong.share(results, counts)
        is_followed = agreement >= evidence.rules.heuristic
        right = evidence.where_right(wrong)
        if (name in joint or (has_two_answers and is_one_choice)) and right.count:
            # A guess often agrees with one of two answers, or with one of several rules.
            is_followed &= (agreement + right.share(results, counts)) / 2 >= _FOLLOWED_OF_TWO
        conditions.append((HEURISTIC + name, is_followed))
    return conditions


def _strategy_conditions(evidence: Evidence, results: Results) -> Conditions:
    conditions: Conditions = []
    for name, is_followed in _strategies_followed(evidence, results[HELD_OUT]).items():
        if name != evidence.held_out.ideal_strategy:
            conditions.append((CHANCE if name == "uniform" else HEURISTIC + name, is_followed))
    return conditions


def _strategies_followed(evidence: Evidence, results: "xr.Dataset") -> dict[Any, np.ndarray]:
    if "strategy_weight" not in results:
        return {}
    is_explained = results.strategy_residual.values <= evidence.rules.residual
    weights = results.strategy_weight.values.T
    names = results.strategy.values.tolist()
    return {name: is_explained & (row > 0.5) for name, row in zip(names, weights, strict=True)}


def _memorised(evidence: Evidence, results: Results, counts: Counts) -> Conditions:
    """Only fresh examples like the training ones tell it from a rule that does not carry."""
    rules = evidence.rules
    name = "token_accuracy" if evidence.is_by_token else "accuracy"
    fit = _values(results[HELD_OUT], f"train_{name}")
    unseen = _values(results[HELD_OUT], name)
    label = UNDECIDED
    for examples in evidence.sets:
        if examples.role == "trained":  # Training has seen all that are like them.
            fit = _values(results[examples.name], name)
            label = MEMORISED
    if evidence.fresh.count >= ENOUGH:
        unseen = evidence.fresh.share(results, counts)
        label = MEMORISED
    return [(label, (fit >= rules.systematic) & (unseen <= fit - rules.memorised))]


def _is_guessing(evidence: Evidence, results: Results) -> np.ndarray:
    """No better than guessing in any set: by whole answer, by token and by loss."""
    margin = evidence.rules.chance_margin
    does_better = []
    for examples in evidence.samples:
        own = results[examples.name]
        if not evidence.is_by_token:
            does_better.append(_values(own, "accuracy") > examples.chance + margin)
        if examples.answer.dtype.kind == "f":
            continue
        accuracy, loss = _of_guessing(examples)
        if examples.has_sequences:
            does_better.append(_values(own, "token_accuracy") > accuracy + margin)
        if "loss_uniform" in own:  # The loss is then the cross-entropy.
            does_better.append(_values(own, "loss") < (1 - margin) * loss)
    return ~_any(does_better)


def _of_guessing(examples: EvaluationSet) -> tuple[float, float]:
    """The token accuracy and the loss of knowing only how common each answer is at its place."""
    if not examples.has_sequences:
        _, counts = np.unique(examples.answer[examples.mask], return_counts=True)
        shares = counts / counts.sum()
        return shares.max(), min(-shares @ np.log(shares), -np.log(max(examples.chance, 1e-9)))
    right = 0
    losses = np.zeros(examples.answer.shape)
    for place in np.flatnonzero(examples.mask.any(axis=0)):
        counts_here = examples.mask[:, place]
        answers = examples.answer[counts_here, place]
        counts = np.bincount(answers)
        right += counts.max()
        losses[counts_here, place] = -np.log(counts[answers] / len(answers))
    return right / examples.mask.sum(), float(losses.mean(axis=1, where=examples.mask).mean())


def _any(each: Iterable[np.ndarray]) -> Any:
    return reduce(operator.or_, each, np.zeros((), bool))


def _values(results: "xr.Dataset", name: str) -> np.ndarray:
    if name not in results:
        return np.full(results.sizes["step"], np.nan)
    return results[name].values


def _first_that_holds(conditions: Conditions, otherwise: str) -> Labels:
    holds = np.broadcast_arrays(*(np.atleast_2d(where) for _, where in conditions))
    return np.select(holds, [label for label, _ in conditions], otherwise)
