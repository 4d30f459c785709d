"""Which of the recorded results tables and figures show besides accuracy and the head scores."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.store import EvaluationSet

_SHOWN_ELSEWHERE = re.compile(
    r"((hard|train|token|train_token)_)?accuracy(_by_.*)?|heuristic_agreement|correct|agrees"
    r"|baseline_.*|loss_uniform|(positional|symbolic)(_shuffled)?|clearance|entropy|swappable_attention"
)


def further_results(names: Iterable[str]) -> list[str]:
    """The loss, and then what other probes than `accuracy` and `scores` recorded."""
    shown = (name for name in names if not _SHOWN_ELSEWHERE.fullmatch(name))
    return sorted(shown, key=lambda name: name != "loss")


def last_results(results: "xr.Dataset", examples: "EvaluationSet") -> dict[str, float]:
    """One member's results at its last evaluation, under names for a reader."""
    accuracies = ["accuracy", "train_accuracy"]
    if examples.mask.sum() > len(examples):
        accuracies += ["token_accuracy", "train_token_accuracy"]
    loss, *others = further_results(map(str, results))
    found = {}
    for name in (loss, *accuracies, *others):
        values = results[name].values[-1] if name in results else np.nan
        if np.isfinite(values).any():
            label = f"{name}, highest" if np.size(values) > 1 else name
            found[label] = float(np.nanmax(values))
        for baseline, value in examples.baselines.get(name, {}).items():
            found[f"{name} of {baseline}"] = value
    return {name: value for name, value in found.items() if np.isfinite(value)}
