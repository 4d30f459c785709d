"""Filling in a member's timeline from its phases and its recorded results."""

from typing import Any

import xarray as xr

from jaxattn.analysis.heads import last_scores, pure_heads
from jaxattn.analysis.last_results import last_results
from jaxattn.analysis.levels import hard_by_level, learnt_at
from jaxattn.analysis.timeline import Phase, Timeline
from jaxattn.heuristics import are_hard
from jaxattn.store import EvaluationSet


def with_findings(
    heading: Timeline, phases: list[Phase], results: xr.Dataset, examples: EvaluationSet
) -> Timeline:
    """`heading` says who the member is and how far it got. `results` end before any divergence."""
    rules = heading.rules
    has_diverged = heading.diverged_step is not None
    outcome = "diverged" if has_diverged else phases[-1].name
    transition = phases[-1].start if outcome == "systematic" else None
    levels = {} if heading.criterion else hard_by_level(examples, rules.by)
    findings: dict[str, Any] = {
        "outcome": outcome,
        "phases": phases,
        "transition_step": transition,
        "heuristic_end": _heuristic_end(phases),
        "pure_heads": pure_heads(results, rules, phases[-1].end, transition) if phases else [],
        "last_scores": last_scores(results),
        "hard_examples": int(are_hard(examples).sum()),
        "hard_examples_by_level": {level: int(hard.sum()) for level, hard in levels.items()},
        "last_results": {} if has_diverged else last_results(results, examples),
        "data": examples.describe_data(),
    }
    for key, hard in (("learnt", False), ("learnt_hard", True)):
        findings[key] = {
            stratum: learnt_at(results, examples, stratum, rules, hard)
            for stratum in examples.strata
        }
    return heading.model_copy(update=findings)


def _heuristic_end(phases: list[Phase]) -> int | None:
    """None if the member is still on a heuristic, or never was."""
    if phases and phases[-1].name == "heuristic":
        return None
    return max((phase.end for phase in phases if phase.name == "heuristic"), default=None)
