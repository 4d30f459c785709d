"""Steps that were not stored: training them again, and checking them against their checksums."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxattn.errors import MismatchError
from jaxattn.store import Block, State, Table
from jaxattn.training.group import Group, stack


def recompute(
    group: Group, device: Any, steps: Sequence[int], lanes: Sequence[int], exact: bool
) -> Iterator[tuple[Table, State]]:
    """The parameters at some sorted steps, a stretch at a time, and the state after it.

    Training starts again from the last state that is stored before them.
    """
    start, *blocks = group.folder.blocks_from_state(steps[0], steps[-1])
    state, recorded = start.state(), Table.join([block.table("log") for block in blocks])
    for stretch in group.unroll(device, state, start.last, steps[-1], partial(_among, steps)):
        if not len(wanted := stretch.params.steps):
            continue
        found, expected = (
            log.values["checksum"][wanted - log.steps[0]][:, lanes]
            for log in (stretch.log, recorded)
        )
        differs = found != expected
        if exact and differs.any() and _accepts_close_copy(group, device, state, blocks[0]):
            exact = False
        if exact and differs.any():
            row, lane = np.argwhere(differs)[0]
            nearest = blocks[-1] if blocks[-1].has_state() else start
            raise MismatchError(
                f"Step {wanted[row]} of member {group.members[lanes[lane]]} has to be "
                "recomputed, and here that gives other bits than training did: the device, a "
                "library version or your own code differs. Accept a close copy with "
                f"exact=False (--inexact), or use a step that is stored whole: {nearest.last}."
            )
        yield stretch.params.select(members=lanes), stretch.padded_state


def _among(chosen: Sequence[int], steps: np.ndarray) -> np.ndarray:
    return np.isin(steps, chosen)


def state_at(
    group: Group, device: Any, step: int, lanes: Sequence[int] | None = None, exact: bool = True
) -> State:
    """The parameters and optimiser state at `step`. If it is recomputed, `lanes` are checked."""
    block = group.folder.block_at(step)
    if step == block.last and block.has_state():
        return block.state()
    ((_, state),) = recompute(group, device, [step], lanes or range(len(group.members)), exact)
    return group.unpad(state)


def first_state(group: Group, device: Any) -> State:
    """A new group's state. A fork has its parents' weights, and any optimiser state that fits."""
    if not group.parents:
        return group.initial_state(device)
    states = [parent.state for parent in group.parents]
    fits = [group.family.takes_opt_state_of(parent.group.family) for parent in group.parents]
    if not all(fits):
        # Some optimisers copy the weights into their state, so it is made from the parents'.
        fresh = group.fresh_opt_state(device, stack([state.params for state in states]))
        for lane in np.flatnonzero(np.logical_not(fits)):
            states[lane] = State(states[lane].params, jax.tree.map(itemgetter(lane), fresh))
    return stack(states)


def require_continuity(group: Group, device: Any, state: State, at: int) -> None:
    """A rebuilt block must lead to the stored one after it, or two histories would join."""
    for block in (one for one in group.folder.blocks() if one.first == at + 1):
        (after,) = group.unroll(device, state, at, at + 1)
        differs = (after.log.values["checksum"] != block.checksums([at + 1])).any()
        if differs and not _accepts_close_copy(group, device, state, block):
            raise MismatchError(
                f"The rebuilt steps do not lead to {block.path}: the device, a library version or "
                "your own code differs. Rebuild them where the run was trained, or delete that "
                "group's later blocks too."
            )


def opens_alike(group: Group, device: Any, state: State, block: Block) -> bool:
    """Whether training from `state` repeats the start of a block, but for rounding.

    The second step's loss shows what the optimiser did in the first. Later steps may drift.
    """
    stretches = group.unroll(device, state, block.first - 1, min(block.first + 1, block.last))
    log = Table.join([stretch.log for stretch in stretches])
    recorded = block.table("log").select(slice(len(log.steps))).values
    slack = dict.fromkeys([*group.config.train.terms, "gradient_norm"], 1e-5)
    slack["learning_rate"] = 1e-6 * max(config.train.learning_rate for config in group.configs)
    return all(
        name in recorded and np.allclose(log.values[name], recorded[name], 1e-3, slack[name], True)
        for name in slack
    )


def _accepts_close_copy(group: Group, device: Any, state: State, block: Block) -> bool:
    """Another release may round otherwise, so its runs get close copies, with a warning."""
    if not (group.earlier_releases and opens_alike(group, device, state, block)):
        return False
    warnings.warn(
        f"jaxattn {' and '.join(group.earlier_releases)} trained this run, and its last bits "
        "cannot be repeated here. Recomputed steps are close copies of the original ones.",
        stacklevel=1,
    )
    return True
