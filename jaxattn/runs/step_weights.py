"""A group's weights at any step: read where they were stored, and otherwise recomputed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxattn.store import Contents, Table
from jaxattn.training.group import Group
from jaxattn.training.recomputing import recompute


def params_at(
    group: Group, device: Any, steps: Sequence[int], lanes: list[int], exact: bool | None
) -> Iterator[tuple[Table, Float[np.ndarray, "step member"]]]:
    """The parameters at sorted `steps`, at most a block at a time, in no set order.

    Each comes with its distance from training's weights, which is 0 unless it is a copy.
    """
    stored, missing = group.folder.sources(steps)
    for block, chosen in stored:
        yield block.params(chosen, lanes), np.zeros((len(chosen), len(lanes)))
    for recomputed in recompute(group, device, missing, lanes, exact):
        yield recomputed.params, recomputed.distances


def store_steps(group: Group, device: Any, steps: Sequence[int]) -> None:
    """Store those of the steps that are missing, and protect them all from pruning."""
    _, missing = group.folder.sources(steps)
    everyone = range(len(group.members))
    # A close copy is no step of the run.
    for recomputed in recompute(group, device, missing, everyone, exact=True):
        for block, inside in group.folder.blocks_at(recomputed.params.steps.tolist()):
            params = recomputed.params.select(np.isin(recomputed.params.steps, inside))
            log = block.table("log").select(params.steps - block.first)
            group.folder.write(Contents(params, log, Table.join([]), {}), kept=True)
    group.folder.pin(steps)
