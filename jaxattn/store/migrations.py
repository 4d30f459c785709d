"""Reading a run of an earlier format as one of today's. The folder is not changed.

Training a run further rewrites its manifest and leaves its blocks, so one run can hold blocks of
several formats. Evaluations are therefore recognised by what they hold.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxattn.heuristics import are_hard
from jaxattn.store.blocks import State
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.store.groups import GroupFolder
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


# A schedule-free optimiser's state has the weights that it trains, under this prefix.
TRAINING_PARAMS = "training_params."
IS_EVALUATED_APART = "is_evaluated_apart"


def upgraded_manifest(
    manifest: dict[str, Any], strata_of: Callable[[int], Collection[str]]
) -> dict[str, Any]:
    """The contents of `run.json` in the latest format. `strata_of` reads an evaluation set."""
    if manifest["format_version"] == 1:
        _to_format_2(manifest, strata_of)
    if manifest["format_version"] == 2:
        _to_format_3(manifest)
    return manifest


def _to_format_2(manifest: dict[str, Any], strata_of: Callable[[int], Collection[str]]) -> None:
    for member in manifest["members"]:
        settings = member["settings"]
        strata = strata_of(member["examples"])
        known = [name for name in ("depth", "hops", "scale") if name in strata]
        settings["phases"]["by"] = known[0] if known else None
        optimizer = settings["train"]["optimizer"]
        if settings["model"]["name"] == "pair_block" and optimizer["name"] == "muon":
            optimizer["orthogonalise"] = False  # Muon found no matrix in this model.
    manifest["format_version"] = 2


def _to_format_3(manifest: dict[str, Any]) -> None:
    """The run's one origin becomes an origin for each member, and its data stays as it was."""
    _keep_data_and_split(manifest)
    for member in manifest["members"]:
        if not member["settings"]["phases"].get("adopt_shortcuts"):
            member["settings"]["phases"]["adopt_shortcuts"] = "auto"
    origin = manifest.pop("origin", None)
    distances = manifest.pop("origin_distances", {})
    for number, member in enumerate(manifest["members"]):
        parent = member.pop("parent", None)
        swept = member.pop("parent_swept", {})
        if origin is not None:
            member["origin"] = {
                "run": origin["run"],
                "member": parent,
                "step": origin["step"],
                "swept": swept,
                "distance": distances.get(str(number)),
            }
    manifest["format_version"] = 3


def _keep_data_and_split(manifest: dict[str, Any]) -> None:
    """Tables were split row by row, no rows were set aside, and some files were read otherwise."""
    tasks = [member["settings"]["task"] for member in manifest["members"]]
    tables = [task for task in tasks if task["name"] == "dataset"]
    if not tables:
        return
    split = {"split_by": "row", "fresh_share": 0.0}
    for task in [*tables, manifest["settings"]["task"]]:
        task |= split
    kept = {f"task.{key}": value for key, value in split.items()}
    digests = {task["data"] for task in tables}
    if len(digests) == 1 and tables[0]["path"]:
        kept["task.data"] = digests.pop()
    manifest["kept_settings"] = kept


def upgraded_state(stored: State, opt_state_names: Collection[str]) -> State:
    """A group's stored state, with the arrays that its optimiser has today.

    Before format 3, a schedule-free run stored the weights that it trained and not their average.
    It goes on so, since its checksums and its curves are of those.
    """
    if IS_EVALUATED_APART in stored.opt_state or IS_EVALUATED_APART not in opt_state_names:
        return stored
    members = len(next(iter(stored.params.values())))
    added = {TRAINING_PARAMS + name: array for name, array in stored.params.items()}
    added[IS_EVALUATED_APART] = np.zeros(members, np.int32)
    return State(stored.params, stored.opt_state | added)


def warn_of_corrections(settings: dict[str, Any], folder: GroupFolder) -> bool:
    """Warn, and return true, if a group's blocks were trained otherwise than was asked."""
    if settings["train"]["optimizer"].get("orthogonalise") is not False:
        return False
    blocks = folder.blocks()
    if not blocks or not _in_format_1(blocks[0].table("evaluations")).any():
        return False
    warnings.warn(
        "jaxattn 0.1.0 trained pair_block with AdamW where Muon was asked for. Train it anew.",
        stacklevel=1,
    )
    return True


def _in_format_1(evaluations: Table) -> Bool[np.ndarray, " step"]:
    """Which rows come from blocks of format 1. Every later block records `token_accuracy`."""
    if "token_accuracy" not in evaluations.values:
        return np.ones(len(evaluations.steps), bool)
    is_missing = np.isnan(evaluations.values["token_accuracy"])
    is_diverged = np.isnan(evaluations.values["accuracy"])
    return (is_missing & ~is_diverged).any(axis=1)


def read_evaluations(
    read: Callable[[Sequence[str]], Table],
    without: Sequence[str],
    settings: dict[str, Any],
    read_examples: Callable[[], EvaluationSet],
) -> Table:
    """A group's evaluations in the latest format. `read` leaves out the results named."""
    table = _without_untested_circuits(read(without))
    if not _in_format_1(table).any():
        return table
    whole = upgraded_evaluations(read(()), settings, read_examples())
    values = {name: rows for name, rows in whole.values.items() if name not in without}
    return Table(whole.steps, values, {name: whole.axes.get(name, ()) for name in values})


def _without_untested_circuits(table: Table) -> Table:
    """In format 2, a circuit's faithfulness was measured on the examples that chose it."""
    if "in_circuit" not in table.values or "circuit_examples" in table.values:
        return table
    warnings.warn(
        "What jaxattn 0.2.0 recorded of the probe circuit is left out, since it was not tested on "
        "other examples. Replay the probe.",
        stacklevel=1,
    )
    untested = {"in_circuit", "random_faithfulness", "model_accuracy"}
    kept = [name for name in table.values if name not in untested and "circuit_" not in name]
    values = {name: table.values[name] for name in kept}
    return Table(table.steps, values, {name: table.axes[name] for name in kept})


def upgraded_evaluations(
    evaluations: Table, settings: dict[str, Any], examples: EvaluationSet
) -> Table:
    """Give the rows of format 1 the results that follow from theirs, and take out wrong ones."""
    is_old = _in_format_1(evaluations)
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
        is_at_level = examples.strata[stratum][None] == np.array(levels)[:, None]
        is_hard = (is_at_level & are_hard(examples)).astype(np.float32)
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
