"""Judging phases on a recorded result other than the accuracy on hard examples."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from jaxattn.errors import InputError, suggest
from jaxattn.settings.phases import AUTO, PhaseRules
from jaxattn.store import EvaluationSet


@dataclass(frozen=True)
class Bound:
    """A result is at least `level` if it `rises`, and else at most that. One entry will do."""

    metric: str
    level: float
    rises: bool

    def holds(self, results: Mapping[str, np.ndarray]) -> bool:
        values = results.get(self.metric, np.nan)
        return bool(np.any(values >= self.level if self.rises else values <= self.level))


@dataclass(frozen=True)
class Criterion:
    """`description` ends the sentence "Systematic means"."""

    systematic: Bound
    chance: Bound
    description: str


def criterion_of(
    rules: PhaseRules, examples: EvaluationSet, recorded: Collection[str]
) -> Criterion | None:
    """What the rules ask of these results. None if they ask for accuracy on hard examples."""
    metric = examples.metric if rules.metric == AUTO else rules.metric
    level = rules.below if rules.above is None else rules.above
    whose = ""
    if metric not in recorded:
        raise InputError(f"phases.metric: '{metric}' is not recorded. {suggest(metric, recorded)}")
    if metric == "accuracy" and level is None:
        return None
    rises = rules.below is None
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

    if metric == "loss" and len(baselines) > 1:
        chance = Bound("loss", max(baselines.values()), rises=True)
    elif examples.mask.sum() == len(examples):
        chance = Bound("accuracy", examples.chance + rules.chance_margin, rises=False)
    else:
        _, counts = np.unique(examples.answer[examples.mask], return_counts=True)
        guessing = counts.max() / counts.sum()
        chance = Bound("token_accuracy", guessing + rules.chance_margin, rises=False)
    description = f"a held-out {metric} of at {'least' if rises else 'most'} {level:.4g}{whose}"
    return Criterion(Bound(metric, level, rises), chance, description)
