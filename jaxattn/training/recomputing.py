"""Steps that were not stored: training them again, and checking them against what was.

`exact` says what to do where the bits differ. True refuses. None accepts a copy that is measured to
be close. False also accepts one that rounding has carried further.
"""

import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxattn.errors import MismatchError
from jaxattn.settings import users_classes
from jaxattn.store import Block, Contents, State, Table
from jaxattn.training.chunks import Whose, no_steps, side_by_side
from jaxattn.training.copies import (
    CLOSE,
    Interval,
    intervals,
    leads_close_to,
    next_stored,
    opens_alike,
)
from jaxattn.training.group import Group
from jaxattn.training.snapshots import Snapshots, snapshots_in


class Recomputed(NamedTuple):
    """Some steps' wanted weights, `side_by_side`, and the whole group's state after them.

    `distances` is 0 for the very bits of training, and else the `Interval.distance` of the copy.
    The state `is_copy` after any step with other bits, even if the weights then come out right.
    """

    params: Table
    distances: Float[np.ndarray, "step column"]
    state: State
    is_copy: bool


def snapshots_at(
    group: Group, device: Any, whose: Whose, exact: bool | None
) -> Iterator[Snapshots]:
    """The weights that are wanted, read or else recomputed, at most a block at a time."""

    def snapshots_of(params: Table, distances: np.ndarray | None = None) -> Snapshots:
        steps = params.steps.tolist()
        indices = side_by_side(whose, steps)
        snapshots = snapshots_in(params, np.array(group.members)[indices], distances)
        counts = np.array([len(whose[step]) for step in steps])
        is_wanted = np.arange(indices.shape[1]) < counts[:, None]
        if is_wanted.all():  # Spares a copy.
            return snapshots
        return jax.tree.map(itemgetter(is_wanted.ravel()), snapshots)

    stored, missing = group.folder.sources(sorted(whose))
    for block, held in stored:
        yield snapshots_of(block.params(held, side_by_side(whose, held)))
    for recomputed in recompute(group, device, _at(missing, whose), exact):
        yield snapshots_of(recomputed.params, recomputed.distances)


def store_steps(group: Group, device: Any, steps: Sequence[int]) -> None:
    """Store those of the steps that are missing, and protect them all from pruning."""
    _, missing = group.folder.sources(steps)
    everyone = range(len(group.members))
    # A close copy is no step of the run.
    for recomputed in recompute(group, device, dict.fromkeys(missing, everyone), exact=True):
        for block, inside in group.folder.blocks_at(recomputed.params.steps.tolist()):
            params = recomputed.params.select(np.isin(recomputed.params.steps, inside))
            log = block.table("log").select(params.steps - block.first)
            group.folder.write(Contents(params, log, Table.join([]), {}), kept=True)
    group.folder.pin(steps)


def recompute(group: Group, device: Any, whose: Whose, exact: bool | None) -> Iterator[Recomputed]:
    """The weights that are wanted, in order. Those that follow one state share one pass."""
    for part in group.folder.split_at_states(sorted(whose)):
        indices = _anyone(whose, part)
        start, *blocks = group.folder.blocks_from_state(part[0], part[-1])
        recorded = Table.join([block.table("log") for block in blocks])
        done = 0
        state = start.state()
        for chunk in group.unroll(device, state, start.last, part[-1], _at(part, whose)):
            differs = _differs(chunk.log, recorded, indices)
            if differs.any():
                break
            steps = chunk.params.steps.tolist()
            if steps:
                yield Recomputed(
                    params=chunk.params,
                    distances=np.zeros(side_by_side(whose, steps).shape),
                    state=chunk.padded_state,
                    is_copy=False,
                )
                done += len(steps)
        if done == len(part):
            continue
        if exact:
            member = group.members[indices[np.argwhere(differs)[0, 1]]]
            raise MismatchError(
                f"Step {part[done]} of member {member} has to be recomputed, and here that gives "
                "other bits than training did: the device, a library version or your own code "
                "differs. Use the setup that trained it, which run.json lists under environments."
            )
        yield from _copies(group, device, part[done:], whose, may_drift=exact is False)


def _copies(
    group: Group, device: Any, steps: Sequence[int], whose: Whose, may_drift: bool
) -> Iterator[Recomputed]:
    """Each interval is measured before any of its steps is given out."""
    indices = _anyone(whose, steps)
    start, *blocks = group.folder.blocks_from_state(steps[0], steps[-1])
    state = start.state()
    if not opens_alike(group, device, state, blocks[0], indices):
        raise MismatchError(
            f"Step {steps[0]} of {group.folder.path} has to be recomputed, and here training "
            f"differs by more than rounding from step {blocks[0].first} on. Restore your own code "
            "and the library versions that run.json lists under environments."
        )
    recorded = Table.join([block.table("log") for block in blocks])
    end = next_stored(group, steps[-1])
    for interval in intervals(group, device, state, start.last, end):
        wanted = steps[bisect_right(steps, interval.start) : bisect_right(steps, interval.end)]
        if not wanted:
            continue
        rows = np.array(wanted) - interval.start - 1
        differs = _differs(interval.log.select(rows), recorded, indices)
        distances = np.zeros((len(wanted), len(group.members)))
        distances[:, indices] = np.where(differs, interval.distance[indices], 0)
        far = [
            index
            for index in np.array(indices)[differs.any(axis=0)]
            if not interval.is_close[index]
        ]
        if far:
            _allow_drift(group, interval, wanted[0], far[0], may_drift)
        elif not may_drift:
            _warn_of_close_copies(group)
        state = interval.before
        for chunk in group.unroll(device, state, interval.start, wanted[-1], _at(wanted, whose)):
            kept = chunk.params.steps.tolist()
            if kept:
                of_kept = distances[np.searchsorted(wanted, kept)]
                yield Recomputed(
                    params=chunk.params,
                    distances=np.take_along_axis(of_kept, side_by_side(whose, kept), axis=1),
                    state=chunk.padded_state,
                    is_copy=True,
                )


def _allow_drift(group: Group, interval: Interval, step: int, index: int, may_drift: bool) -> None:
    """Refuse a copy that is not close, or say how far off it is."""
    finding = "no later step is stored to compare the copy with"
    if interval.is_measured:
        finding = (
            f"by step {interval.end} the copy is off by {interval.distance[index]:.2g} of the "
            "weights' norm, which is not close"
        )
    cause = f"Step {step} of member {group.members[index]} has to be recomputed, and {finding}."
    hint = "Use a stored step, or the setup that run.json lists under environments."
    # Drift cannot be told from an edit that acts only later.
    if users_classes(group.config.train):
        raise MismatchError(f"{cause} Your own training code may have changed. {hint}")
    if not may_drift:
        raise MismatchError(f"{cause} {hint} Or accept the copy with exact=False (--inexact).")
    warnings.warn(cause, stacklevel=1)


def _warn_of_close_copies(group: Group) -> None:
    warnings.warn(
        f"Another setup trained {group.folder.path.parents[1]}, and its last bits cannot be "
        "repeated here. Recomputed steps are close copies: at the next stored step, they miss its "
        f"weights by under {CLOSE:.1%} of their norm.",
        stacklevel=1,
    )


def _anyone(whose: Whose, steps: Sequence[int]) -> list[int]:
    """The indices that are wanted at any of these steps."""
    return sorted({index for step in steps for index in whose[step]})


def _at(steps: Sequence[int], whose: Whose) -> Whose:
    return {step: whose[step] for step in steps}


def _differs(
    log: Table, recorded: Table, indices: Sequence[int]
) -> Bool[np.ndarray, "step member"]:
    expected = recorded.values["checksum"][log.steps - recorded.steps[0]]
    return (log.values["checksum"] != expected)[:, list(indices)]


def comes_back(group: Group, device: Any, start: Block, blocks: Sequence[Block]) -> bool:
    """Whether the state of `start` leads to all that `blocks` store, bit for bit."""
    state = start.state()
    everyone = range(len(group.members))
    for block in blocks:
        recorded = block.table("log")
        for chunk in group.unroll(device, state, block.first - 1, block.last, no_steps):
            if _differs(chunk.log, recorded, everyone).any():
                return False
        state = chunk.padded_state
    return blocks[-1].stores_opt_state(group.unpad(state.opt_state))


def measured_state(
    group: Group, device: Any, step: int, indices: Sequence[int], exact: bool | None
) -> tuple[State, dict[int, float]]:
    """The whole group's state at `step`. If it is a copy, each of `indices` has a distance."""
    block = group.folder.block_at(step)
    if step == block.last and block.has_state():
        return block.state(), {}
    (recomputed,) = recompute(group, device, {step: indices}, exact)
    state = group.unpad(recomputed.state)
    sources, _ = group.folder.sources([step])
    for holder, _ in sources:  # Then only the optimiser's state can be a copy.
        stored = holder.params([step], range(len(group.members)))
        state = State({name: rows[0] for name, rows in stored.values.items()}, state.opt_state)
    if not recomputed.is_copy:
        return state, {}
    return state, dict(zip(indices, recomputed.distances[0].tolist(), strict=True))


def state_at(group: Group, device: Any, step: int) -> State:
    """The state that training resumes from."""
    state, _ = measured_state(group, device, step, range(len(group.members)), exact=None)
    return state


def require_continuity(group: Group, device: Any, state: State, at: int) -> None:
    """A rebuilt block must lead to the stored one after it, or two histories would join."""
    everyone = range(len(group.members))
    for block in group.folder.blocks():
        if block.first != at + 1:
            continue
        (after,) = group.unroll(device, state, at, at + 1)
        if not _differs(after.log, block.table("log"), everyone).any():
            return
        if not leads_close_to(group, device, state, block):
            raise MismatchError(
                f"The rebuilt steps do not lead to {block.path}: the device, a library version or "
                "your own code differs. Rebuild them where the run was trained, or delete that "
                "group's later blocks too."
            )
        _warn_of_close_copies(group)
