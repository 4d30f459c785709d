"""What a fork changed, and what came of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxattn.analysis.accounts.headline import (
    Words,
    goal_of,
    has_learnt,
    member_link,
    state_of,
    when,
)
from jaxattn.analysis.accounts.wording import counted, delay, listed
from jaxattn.analysis.setting_names import describe_value, short_keys
from jaxattn.analysis.timeline import Timeline
from jaxattn.settings import flatten
from jaxattn.store.manifest import CONTROL, Origin

if TYPE_CHECKING:
    import xarray as xr

_MOST_NAMED = 3
_MOST_ARMS = 6
_PINNED = ("train.decay_steps", "trained_lengths")  # A fork sets these so that nothing moves.


def changes_between(parent: Mapping[str, Any], child: Mapping[str, Any]) -> dict[str, list[Any]]:
    """For each setting in which two members differ, the parent's value and the child's."""
    old = flatten(parent)
    new = flatten(child)
    keys = [key for key in new if not key.startswith(_PINNED)]
    return {key: [old.get(key), new[key]] for key in keys if old.get(key) != new[key]}


def describe_changes(changes: Mapping[str, Sequence[Any]], with_old: bool = False) -> str:
    described = []
    for name, (old, new) in zip(short_keys(changes), changes.values(), strict=True):
        text = f"{name} {describe_value(new)}"
        described.append(f"{text} in place of {describe_value(old)}" if with_old else text)
    return ", ".join(described)


def of_origins(origins: Sequence[Origin], name: str, parent_name: str) -> str:
    """Say where a fork began, and which changes all of its members share."""
    parents = sorted({origin.member for origin in origins})
    steps = sorted({origin.step for origin in origins})
    who = counted(len(parents), "member")
    if len(parents) <= _MOST_NAMED:
        who = f"{'member' if len(parents) == 1 else 'members'} {listed(map(str, parents))}"
    at = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
    text = f"{name} is a fork of {who} of {parent_name}, from {at}"
    first = origins[0].changed or {}
    shared = {
        key: values
        for key, values in first.items()
        if all((origin.changed or {}).get(key) == values for origin in origins)
    }
    return f"{text}, with {describe_changes(shared, with_old=True)}. " if shared else f"{text}. "


def of_parents(parents: Sequence[Timeline], first: int) -> Words:
    """Say what became of a few parents, whose first member has the place `first` on the page."""
    if len(parents) > _MOST_NAMED:
        return []
    words: Words = []
    for parent in parents:
        fate = state_of(parent).format(has="has")
        if has_learnt(parent):
            fate = f"{goal_of([parent])} {when(parent)}"
        words += ["The parent, ", member_link(parent, first), f", {fate}. "]
    return words


def arm_rows(comparison: "xr.Dataset") -> list[dict[Any, Any]]:
    """A row for each arm but the control, at each fork step. `label` names it."""
    table = comparison[["delay", "low", "high", "pairs", "censored", "verdict"]]
    rows = table.to_dataframe().reset_index().to_dict("records")
    for row in rows:
        row["label"] = row["arm"]
        if "fork_step" in table.dims:
            row["label"] += f", from {row['fork_step']}"
    return [row for row in rows if row["arm"] != CONTROL]


def of_arms(comparison: "xr.Dataset") -> str:
    rows = arm_rows(comparison)
    if len(rows) > _MOST_ARMS:
        arms = defaultdict(list)
        for row in rows:
            arms[row["verdict"]].append(row)
        counts = [f"{len(alike)} {verdict}" for verdict, alike in arms.items()]
        return (
            f"Against the control, its {len(rows)} arms are: {listed(counts)}. {comparison.about} "
        )
    sentences = []
    for row in rows:
        outcome = "at the very same step as in the control"
        if math.isnan(row["delay"]):
            outcome = "too late to compare with the control"
        elif row["verdict"] != "same":
            outcome = delay(row["delay"], row["low"], row["high"])
            outcome += f" than in the control, over {counted(row['pairs'], 'pair')}"
        if row["verdict"] == "undecided":
            outcome += ", which does not decide"
        sentences.append(f"In the arm {row['label']}, the rule comes {outcome}. ")
    return f"{''.join(sentences)}{comparison.about} "
