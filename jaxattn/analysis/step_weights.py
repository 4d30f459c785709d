"""A group's weights at any step: read where they were stored, and otherwise recomputed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxattn.analysis.records import sources
from jaxattn.store import Contents, Table
from jaxattn.training.group import Group
from jaxattn.training.recomputing import recompute


def params_at(
    group: Group, device: Any, steps: Sequence[int], lanes: list[int], exact: bool
) -> Iterator[Table]:
    """The parameters at `steps`, at most a block at a time, in no set order."""
    for block, chosen, is_stored in sources(group.folder, steps):
        if is_stored:
            yield block.params(chosen, lanes)
        else:
            yield from (table for table, _ in recompute(group, device, chosen, lanes, exact))


def store_missing(group: Group, device: Any, steps: Sequence[int]) -> None:
    group = replace(group, earlier_releases=())  # A close copy is no step of the run.
    for block, chosen, is_stored in sources(group.folder, steps):
        if not is_stored:
            log, lanes = block.table("log"), list(range(len(group.members)))
            for params, _ in recompute(group, device, chosen, lanes, exact=True):
                rows = log.select(params.steps - block.first)
                group.folder.write(Contents(params, rows, Table.join([]), {}), kept=True)
