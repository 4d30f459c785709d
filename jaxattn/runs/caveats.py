"""Warnings about stored results that would mislead if they were taken as they stand."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from jaxattn.analysis.timeline import Timeline
from jaxattn.runs.records import Records
from jaxattn.settings.keys import differences, flatten

_FEW_EXAMPLES = 50
_NOT_FOR_TRAINING = ("evaluate.", "checkpoint.", "phases.", "train.group_size", "train.steps")


def warn_of_twins(records: Records) -> None:
    """Members that were meant to differ, and trained alike, are not independent results."""
    manifest = records.manifest
    alike = defaultdict(list)
    for number, group in enumerate(manifest.groups):
        blocks = records.folder.group(number).blocks()
        if len(blocks) > 1 and blocks[-1].last == manifest.members[group.members[0]].last_step:
            log = blocks[-1].table("log")
            for index in np.flatnonzero(log.values["finite"][-1]):
                end = tuple(log.values[name][-1, index] for name in ("checksum", "train_loss"))
                member = group.members[index]
                alike[blocks[-1].last, manifest.members[member].examples, end].append(member)
    for first, *others in alike.values():
        own = flatten(manifest.members[first].settings)
        theirs = [flatten(manifest.members[member].settings) for member in others]
        differing = {key for settings in theirs for key in differences(own, settings)}
        keys = sorted(key for key in differing if not key.startswith(_NOT_FOR_TRAINING))
        if keys:
            warnings.warn(
                f"Members {[first, *others]} have the same weights, so {' and '.join(keys)} had no "
                "effect on them. Count them as one.",
                stacklevel=1,
            )
            return


def warn_of_small_levels(timelines: Iterable[Timeline]) -> None:
    """A level with few hard examples passes or fails its threshold by luck."""
    for timeline in timelines:
        by = timeline.rules.by
        counts = timeline.hard_examples_by_level
        few = [f"{n} at {by} {at}" for at, n in counts.items() if n < _FEW_EXAMPLES]
        if few:
            warnings.warn(
                f"Under {_FEW_EXAMPLES} examples that no heuristic gets right decide the phases: "
                f"{', '.join(few)}. So transition steps are rough, and such a level fails only if "
                "it is clearly below the threshold. Raise evaluate.examples.",
                stacklevel=1,
            )
            return
