"""Steps that were not stored: training them again, and checking them against their checksums."""

import warnings
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxattn.errors import MismatchError
from jaxattn.store import Block, State, Table
from jaxattn.training.group import Group, Parent, stack


def recompute(
    group: Group, device: Any, block: Block, steps: Sequence[int], lanes: Sequence[int], exact: bool
) -> Iterator[tuple[Table, State]]:
    """The parameters at some steps of a block, a stretch at a time, and the state after it."""
    state = group.folder.block_at(block.first - 1).state()
    for stretch in group.unroll(device, state, block.first - 1, steps[-1]):
        wanted = np.isin(stretch.log.steps, steps)
        log = stretch.log.select(wanted, lanes)
        differs = log.values["checksum"] != block.checksums(log.steps)[:, lanes]
        exact = exact and not (differs.any() and _accepts_close_copy(group, device, state, block))
        if exact and differs.any():
            row, lane = np.argwhere(differs)[0]
            raise MismatchError(
                f"Step {log.steps[row]} of member {group.members[lanes[lane]]} has to be "
                "recomputed, and here that gives other bits than training did: the device, a "
                "library version or your own code differs. Accept a close copy with "
                f"exact=False (--inexact), or use a step that is stored whole: {block.last}."
            )
        if wanted.any():
            yield stretch.params.select(wanted, lanes), stretch.padded_state


def parent_state(parent: Parent, device: Any, step: int) -> State:
    """The parameters and optimiser state of one member at `step`."""
    block, lane = parent.group.folder.block_at(step), parent.group.members.index(parent.member)
    if step == block.last:
        state = block.state()
    else:
        ((_, state),) = recompute(parent.group, device, block, [step], [lane], parent.exact)
    return jax.tree.map(itemgetter(lane), parent.group.unpad(state))


def first_state(group: Group, device: Any) -> State:
    """A new group's state. A fork has its parents' weights, and any optimiser state that fits."""
    if not group.parents:
        return group.initial_state(device)
    states = [parent_state(parent, device, group.first_step) for parent in group.parents]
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
