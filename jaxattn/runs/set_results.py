"""A group's results on each judged set: as training recorded them, or else measured now."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn.runs.records import Records
from jaxattn.runs.run_history import RunHistory
from jaxattn.store import EvaluationSet, Table
from jaxattn.training.sets.judged import draw_sets, measure_set
from jaxattn.training.snapshots import Snapshots

_GATHERED_BYTES = 32 * 2**20  # Enough to fill many calls of a probe, and little to hold.


def sets_of(
    records: Records, history: RunHistory | None, member: int, device: Any
) -> list[EvaluationSet] | None:
    """The stored sets. A run that has none gets them drawn, if its task can be built."""
    stored = records.judged_sets(member)
    if stored or history is None:
        return stored
    programs = history.group(member, device).programs
    return draw_sets(programs, records.examples(member), device)


def measure_sets(
    history: RunHistory,
    members: Sequence[int],
    sets: Sequence[EvaluationSet],
    steps: Sequence[int],
    device: Any,
) -> dict[str, Table]:
    """The results of a whole group's `members` at these steps, by each set's key."""
    group = history.group(members[0], device)
    parts = defaultdict(list)
    for snapshots in history.weights(dict.fromkeys(members, steps), device):
        for examples in sets:
            rows = measure_set(group, examples, snapshots, device)
            parts[examples.key].append(rows.by_step(len(members)))
    return {key: Table.join(tables).in_order() for key, tables in parts.items()}


def add_missing_results(history: RunHistory, number: int, device: Any) -> None:
    """Measure a group on the sets that it has gained since it was trained, and store that."""
    records = history.records
    members = records.manifest.groups[number].members
    sets = records.judged_sets(members[0]) or []
    known = records.set_results(number, sets)
    missing = [examples for examples in sets if examples.name not in known]
    if missing:
        steps = history.select(None, members[:1])[members[0]]
        records.store_added_results(number, measure_sets(history, members, missing, steps, device))


def gathered(each: Iterator[Snapshots]) -> Iterator[Snapshots]:
    """Join small reads, so that an accelerator's calls are full."""
    parts = []
    size = 0
    for snapshots in each:
        parts.append(snapshots)
        size += sum(array.nbytes for array in snapshots.params.values())
        if size >= _GATHERED_BYTES:
            yield _joined(parts)
            parts = []
            size = 0
    if parts:
        yield _joined(parts)


def _joined(parts: Sequence[Snapshots]) -> Snapshots:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
