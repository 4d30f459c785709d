"""Filling in a member's timeline from its phases and its recorded results."""

from typing import Any

import numpy as np
import xarray as xr

from jaxattn.analysis.evidence import ENOUGH, Evidence, Results, each_once
from jaxattn.analysis.heads import clear_heads, last_scores, pure_heads
from jaxattn.analysis.last_results import last_results
from jaxattn.analysis.levels import last_by_level, learnt_at
from jaxattn.analysis.phases import PhaseFinder
from jaxattn.analysis.timeline import Phase, Timeline
from jaxattn.store import EvaluationSet
from jaxattn.store.evaluation_sets import HELD_OUT

_MOST_NAMED = 4
_MOST_LEVELS = 32


def with_findings(
    heading: Timeline, finder: PhaseFinder, recorded: xr.Dataset, end: int
) -> Timeline:
    """`heading` says who the member is and how far it got. Its results stop before step `end`.

    `recorded` has what training recorded, under any steering.
    """
    rules = heading.rules
    evidence = finder.evidence
    examples = evidence.held_out
    phases = finder.phases(end, heading.located)
    has_diverged = heading.diverged_step is not None
    outcome = "diverged" if has_diverged else phases[-1].name
    transition = phases[-1].start if outcome == "systematic" else None
    clear = clear_heads(recorded, end)
    findings: dict[str, Any] = {
        "outcome": outcome,
        "phases": phases,
        "transition_step": transition,
        "heuristic_end": _heuristic_end(phases),
        "lost_step": _lost_step(phases),
        "criterion": finder.criterion,
        "reason": _reason(outcome, finder),
        "unit": "token" if evidence.is_by_token else "example",
        "heuristics": list(evidence.heuristics),
        "sets": [one.name for one in evidence.samples],
        "shallow": examples.shallow,
        "clear_heads": clear,
        "pure_heads": pure_heads(recorded, rules, end, transition, clear),
        "last_scores": last_scores(recorded, clear),
        "hard_examples": evidence.hard_count,
        "hard_examples_by_level": {} if finder.criterion else evidence.held_out_levels,
        "data": examples.describe_data(),
        "overlap": examples.counts["overlap"] if examples.counts else 0,
    }
    alone = finder.recorded[HELD_OUT]
    if not has_diverged:
        findings["last_by_level"] = last_by_level(alone, examples)
        findings["last_results"] = last_results(recorded, finder.recorded, evidence)
    for key, hard in (("learnt", False), ("learnt_hard", True)):
        findings[key] = {
            stratum: learnt_at(alone, examples, stratum, rules, hard) for stratum in examples.strata
        }
    return heading.model_copy(update=findings)


def _reason(outcome: str, finder: PhaseFinder) -> str:
    evidence = finder.evidence
    last = {name: results.isel(step=[-1]) for name, results in finder.recorded.items()}
    if outcome == "narrow":
        return _where_it_fails(evidence, last, by_criterion=bool(finder.criterion))
    if outcome == "heuristic" and not finder.criterion and "strategy_weight" in last[HELD_OUT]:
        return (
            "Its task names no ideal_strategy, so it is judged by accuracy. If answers are partly "
            "random, its strategy may be the best there is."
        )
    if outcome == "transition" and not finder.criterion:
        return _how_far_it_got(evidence, last)
    if outcome != "undecided":
        return ""
    return evidence.doubt or (
        f"It fits its training examples and not the held-out ones. Under {ENOUGH} fresh ones like "
        "the former were tried, so it may have memorised them, or learnt a rule that does not "
        "carry."
    )


def _how_far_it_got(evidence: Evidence, last: Results) -> str:
    once = each_once(last)
    tests = [*evidence.overall_tests, *evidence.hard_tests]
    shares = {test: test.share(last, once).item() for test in tests}
    failed = [test for test in tests if shares[test] < evidence.bar(test)]
    if not failed:
        return "It passes at the last evaluation, and has not yet done so for long enough."
    worst = min(failed, key=shares.__getitem__)
    return f"It falls shortest on {worst.name}, where it is {shares[worst]:.0%} right."


def _where_it_fails(evidence: Evidence, last: Results, by_criterion: bool) -> str:
    if by_criterion:
        others = [one.name for one in evidence.samples if one.role != "fresh"]
        return f"It passes on examples like the training ones, and not on all of {_listed(others)}."
    once = each_once(last)
    failures = []
    for test, examples in zip(evidence.overall_tests, evidence.samples, strict=True):
        share = test.share(last, once).item()
        if share < evidence.clearly_below(test):
            levels = _failed_levels(examples, last[examples.name], evidence)
            failures.append(f"{share:.0%} on {test.name}{levels}")
    for test in [] if failures else evidence.hard_tests:
        share = test.share(last, once).item()
        if share < evidence.clearly_below(test):
            failures.append(f"{share:.0%} on {test.name}")
    fresh = evidence.fresh.share(last, once).item()
    return f"It is {fresh:.0%} right on examples like the training ones, but {_listed(failures)}."


def _failed_levels(examples: EvaluationSet, last: xr.Dataset, evidence: Evidence) -> str:
    """Name the levels that fail, by the first stratum of which others pass."""
    if evidence.is_by_token:
        return ""
    for stratum in sorted(examples.strata, key=lambda name: name != evidence.rules.by):
        level_of = examples.strata[stratum]
        levels = np.unique(level_of).tolist()
        shares = {level: last.correct.values[0, level_of == level].mean() for level in levels}
        failed = [level for level in levels if shares[level] < evidence.rules.systematic]
        if 0 < len(failed) < len(levels) <= _MOST_LEVELS:
            names = [f"{shares[at]:.0%} at {examples.name_level(stratum, at)}" for at in failed]
            return f" ({_listed(names)})"
    return ""


def _listed(items: list[str]) -> str:
    shown = ", ".join(items[:_MOST_NAMED])
    return f"{shown} and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else shown


def _lost_step(phases: list[Phase]) -> int | None:
    if not phases or phases[-1].name in ("systematic", "undecided"):
        return None
    return max((phase.end for phase in phases if phase.name == "systematic"), default=None)


def _heuristic_end(phases: list[Phase]) -> int | None:
    """None if the member is still on a heuristic, or never was."""
    if phases and phases[-1].name == "heuristic":
        return None
    return max((phase.end for phase in phases if phase.name == "heuristic"), default=None)
