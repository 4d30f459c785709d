"""Reading a run of an earlier format as one of today's. The folder is not changed.

Training a run further rewrites its manifest and leaves its blocks, so one run can hold blocks of
several formats. Evaluations are therefore recognised by what they hold.
"""

import warnings
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxattn.settings.phases import AUTO
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.store.tables import Table

# In format 1 these probes read each example's last position, even where that was padding.
_READ_AT_THE_END = {
    "scores": ("positional", "symbolic", "entropy", "swappable_attention", "prefix_attention"),
    "plane_scores": ("plane_positional", "plane_symbolic", "plane_share"),
    "discrepancy": ("discrepancy", "worst_discrepancy"),
    "queries_and_keys": ("rotated_query", "rotated_key"),
    "previous_token": ("previous_token",),
    "induction": ("induction",),
    "linear_probe": ("probe_accuracy",),
    "subspace": (
        "subspace_accuracy",
        "subspace_basis",
        "subspace_label",
        "subspace_moved",
        "subspace_point",
        "subspace_rank",
        "random_moved",
        "whole_moved",
    ),
    "patch": (
        "patch_effect",
        "patch_examples",
        "patch_gap",
        "patch_moved",
        "patch_normalised",
        "unpatched_moved",
    ),
    "ablate": (
        "ablation_accuracy",
        "ablation_effect",
        "ablation_examples",
        "ablation_gap",
        "ablation_normalised",
        "unablated_accuracy",
    ),
}


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """The contents of `run.json` in the latest format."""
    if manifest["format_version"] == 1:
        for member in manifest["members"]:
            settings = member["settings"]
            settings["phases"]["by"] = AUTO
            optimizer = settings["train"]["optimizer"]
            if settings["model"]["name"] == "pair_block" and optimizer["name"] == "muon":
                optimizer["orthogonalise"] = False  # Muon found no matrix in this model.
        manifest["format_version"] = 2
    return manifest


def difficulty_stratum(examples: EvaluationSet) -> str | None:
    """What `phases.by=auto` means in a run of format 1, whose task could not name a stratum."""
    return next((name for name in ("depth", "hops", "scale") if name in examples.strata), None)


def in_format_1(evaluations: Table) -> Bool[np.ndarray, " step"]:
    """Which rows come from blocks of format 1. Every later block records `token_accuracy`."""
    if "token_accuracy" not in evaluations.values:
        return np.ones(len(evaluations.steps), bool)
    is_missing = np.isnan(evaluations.values["token_accuracy"])
    is_diverged = np.isnan(evaluations.values["accuracy"])
    return (is_missing & ~is_diverged).any(axis=1)


def upgraded_evaluations(
    evaluations: Table, settings: dict[str, Any], examples: EvaluationSet
) -> Table:
    """Give the rows of format 1 the results that follow from theirs, and take out wrong ones."""
    is_old = in_format_1(evaluations)
    values = dict(evaluations.values)
    axes = dict(evaluations.axes)

    def set_old_rows(name: str, replacement: np.ndarray) -> None:
        rows = np.array(values.get(name, replacement), np.float32)
        rows[is_old] = replacement[is_old]
        values[name] = rows

    is_diverged = np.isnan(values["accuracy"])
    for stratum in examples.strata:
        name = f"hard_accuracy_by_{stratum}"
        axes[name] = axes[f"accuracy_by_{stratum}"]
        ((_, levels),) = axes[name]
        is_hard = examples.hard_by_level(stratum, levels).astype(np.float32)
        with np.errstate(invalid="ignore"):  # A level may have no hard example.
            shares = values["correct"] @ is_hard.T / is_hard.sum(axis=1)
        shares[is_diverged] = np.nan
        set_old_rows(name, shares)

    has_single_answers = examples.mask.sum() == len(examples)
    if has_single_answers:
        set_old_rows("token_accuracy", values["accuracy"])

    for probe in _misread_probes(settings, examples):
        warnings.warn(
            f"What jaxattn 0.1.0 recorded of the probe {probe} is left out, since it was read from "
            "the padding of shorter examples. Replay the probe.",
            stacklevel=1,
        )
        for name in values.keys() & _READ_AT_THE_END[probe]:
            if is_old.all():
                del values[name]
                del axes[name]
            else:
                set_old_rows(name, np.full(values[name].shape, np.nan))
    return Table(evaluations.steps, values, axes)


def _misread_probes(settings: dict[str, Any], examples: EvaluationSet) -> list[str]:
    if examples.mask[:, -1].all():
        return []
    recorded = {probe["name"] for probe in settings["evaluate"]["probes"]}
    return sorted(recorded & _READ_AT_THE_END.keys())
