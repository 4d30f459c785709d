"""Warnings about stored results that would mislead if they were taken as they stand."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from jaxattn.analysis.records import PER_EXAMPLE, Records
from jaxattn.analysis.timeline import Timeline
from jaxattn.settings.keys import differences, flatten

_FIRST_RELEASE = "0.1.0"
_FEW_EXAMPLES = 50
# The probes that the first release read at the last position, padding or not.
_READ_PADDING = {
    *("scores", "plane_scores", "discrepancy", "queries_and_keys", "previous_token", "induction"),
    *("linear_probe", "subspace", "patch", "ablate"),
}
_NOT_FOR_TRAINING = ("evaluate.", "checkpoint.", "phases.", "train.group_size", "train.steps")


def warn_of_twins(records: Records) -> None:
    """Members that were meant to differ, and trained alike, are not independent results."""
    manifest, alike = records.manifest, defaultdict(list)
    for index, group in enumerate(manifest.groups):
        blocks = records.folder.group(index).blocks()
        if len(blocks) > 1 and blocks[-1].last == manifest.members[group.members[0]].last_step:
            log = blocks[-1].table("log")
            for lane in np.flatnonzero(log.values["finite"][-1]):
                end = tuple(log.values[name][-1, lane] for name in ("checksum", "train_loss"))
                member = group.members[lane]
                alike[blocks[-1].last, manifest.members[member].examples, end].append(member)
    for first, *others in alike.values():
        own, *theirs = (flatten(manifest.members[one].settings) for one in (first, *others))
        differing = {key for settings in theirs for key in differences(own, settings)}
        if keys := sorted(key for key in differing if not key.startswith(_NOT_FOR_TRAINING)):
            warnings.warn(
                f"Members {[first, *others]} have the same weights, so {' and '.join(keys)} had no "
                "effect on them. Count them as one.",
                stacklevel=1,
            )
            return


def warn_of_small_levels(timelines: Iterable[Timeline]) -> None:
    """A level with few hard examples passes or fails its threshold by luck."""
    for timeline in timelines:
        by, counts = timeline.rules.by, timeline.hard_examples_by_level
        if few := [f"{n} at {by} {at}" for at, n in counts.items() if n < _FEW_EXAMPLES]:
            warnings.warn(
                f"Under {_FEW_EXAMPLES} examples that no heuristic gets right decide the phases: "
                f"{', '.join(few)}. So transition steps are rough, and a level with none is not "
                "judged. Raise evaluate.examples.",
                stacklevel=1,
            )
            return


def warn_of_corrections(records: Records) -> None:
    """Say what the first release recorded wrongly in this run."""
    if _FIRST_RELEASE not in records.manifest.earlier_releases:
        return
    found = set()
    for group in records.manifest.groups:
        settings = records.manifest.members[group.members[0]].settings
        probes = sorted(_READ_PADDING & {one["name"] for one in settings["evaluate"]["probes"]})
        if probes and not records.examples(group.members[0]).mask[:, -1].all():
            found.add(
                f"recorded {' and '.join(probes)} from the padding of this run's shorter examples. "
                "Replay to get the right figures"
            )
        if settings["train"]["optimizer"].get("orthogonalise") is False:
            found.add("trained pair_block with AdamW where Muon was asked for. Train it anew")
    for fault in sorted(found):
        warnings.warn(f"jaxattn {_FIRST_RELEASE} {fault}.", stacklevel=1)


def has_false_outcome(records: Records, timeline: Timeline) -> bool:
    """The first release could end a timeline in a phase whose rule had stopped holding."""
    if _FIRST_RELEASE not in records.manifest.earlier_releases:
        return False
    group, lane = records.manifest.place(timeline.member)
    table = records.folder.group(group).blocks()[-1].table("evaluations", PER_EXAMPLE)
    last, rules = {name: rows[-1, lane] for name, rows in table.values.items()}, timeline.rules
    match timeline.outcome:
        case "chance":
            return last["accuracy"] > records.examples(timeline.member).chance + rules.chance_margin
        case "heuristic":
            return not (last["heuristic_agreement"] >= rules.heuristic).any()
        case "systematic":
            return last["hard_accuracy"] < rules.systematic
    return False
