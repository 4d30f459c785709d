"""Which of the recorded results tables and figures show besides accuracy and the head scores."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.analysis.evidence import Evidence, Results

_SHOWN_ELSEWHERE = re.compile(
    r"((hard|train|token|train_token)_)?accuracy(_by_.*)?|heuristic_agreement|correct|agrees"
    r"|(hard_)?tokens_(right|agreeing)|baseline_.*|loss_uniform|loss_by_set|strategy_(weight|kl)|"
    r"(positional|symbolic)(_shuffled)?|clearance|entropy|swappable_attention"
)


def further_results(names: Iterable[str]) -> list[str]:
    """The loss, and then what other probes than `accuracy` and `scores` recorded."""
    shown = (name for name in names if not _SHOWN_ELSEWHERE.fullmatch(name))
    return sorted(shown, key=lambda name: name != "loss")


def last_results(
    recorded: "xr.Dataset", by_set: "Results", evidence: "Evidence"
) -> dict[str, float]:
    """One member's results at its last evaluation, under names for a reader.

    `recorded` is under any steering, and the results `by_set` are of the weights alone.
    """
    examples = evidence.held_out
    alone = by_set[examples.name]
    accuracies = ["accuracy", "train_accuracy"]
    if examples.has_sequences:
        accuracies += ["token_accuracy", "train_token_accuracy"]
    loss, *others = further_results(map(str, recorded))
    found = {}
    for name in (loss, *accuracies, *others):
        value = _highest(alone if name in alone else recorded, name)
        has_axes = name in recorded and recorded[name].ndim > 1
        found[f"{name}, highest" if has_axes else name] = value
        steered = _highest(recorded, name)
        if name in (loss, *accuracies) and not np.isclose(steered, value, rtol=1e-3):
            found[f"{name}, steered"] = steered
        for baseline, figure in examples.baselines.get(name, {}).items():
            found[f"{name} of {baseline}"] = figure

    metric = "token_accuracy" if evidence.is_by_token else "accuracy"
    for other in evidence.sets[1:]:
        if other.role not in ("hard", "rule"):
            found[f"{metric} on {other.name}"] = _highest(by_set[other.name], metric)
    if "strategy_weight" in alone:
        for name, weight in alone.strategy_weight[-1].to_series().items():
            found[f"weight of {name}"] = float(weight)
    return {name: value for name, value in found.items() if np.isfinite(value)}


def _highest(results: "xr.Dataset", name: str) -> float:
    values = results[name].values[-1] if name in results else np.nan
    return float(np.nanmax(values)) if np.isfinite(values).any() else np.nan
