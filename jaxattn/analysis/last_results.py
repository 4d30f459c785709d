"""Which of the recorded results tables and figures show besides accuracy and the head scores."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxattn.store import EvaluationSet, Table

_SHOWN_ELSEWHERE = re.compile(
    r"((hard|train|token|train_token)_)?accuracy(_by_.*)?|heuristic_agreement|correct|agrees"
    r"|baseline_.*|(positional|symbolic)(_shuffled)?|clearance|entropy|swappable_attention"
)


def further_results(names: Iterable[str]) -> list[str]:
    """The loss, and then what other probes than `accuracy` and `scores` recorded."""
    shown = (name for name in names if not _SHOWN_ELSEWHERE.fullmatch(name))
    return sorted(shown, key=lambda name: name != "loss")


def last_results(evaluations: "Table", examples: "EvaluationSet") -> dict[str, float]:
    """One member's results at its last evaluation, under names for a reader."""
    kinds = ["accuracy"]
    if examples.mask.sum() > len(examples):
        kinds.append("token_accuracy")
    loss, *others = further_results(evaluations.values)
    accuracies = (prefix + kind for kind in kinds for prefix in ("", "train_"))
    found = {}
    for name in (loss, *accuracies, *others):
        values = evaluations.values.get(name, np.zeros((0, 1)))[-1:, 0]
        if np.isfinite(values).any():
            label = f"{name}, highest" if values.size > 1 else name
            found[label] = float(np.nanmax(values))
        found |= {f"{name} of {k}": v for k, v in examples.baselines.get(name, {}).items()}
    return {name: value for name, value in found.items() if np.isfinite(value)}
