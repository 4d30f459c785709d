"""Steps that were not stored: training them again, and checking them against what was.

`exact` says what to do where the bits differ. True refuses. None accepts a copy that is measured to
be close. False also accepts one that rounding has carried further.
"""

import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxattn.errors import MismatchError
from jaxattn.settings import users_classes
from jaxattn.store import Block, Contents, State, Table
from jaxattn.training.copies import (
    CLOSE,
    Interval,
    intervals,
    leads_close_to,
    next_stored,
    no_steps,
    opens_alike,
)
from jaxattn.training.group import Group
from jaxattn.training.snapshots import Snapshots, snapshots_in


class Recomputed(NamedTuple):
    """The chosen members' weights at some steps, and the whole group's state after them.

    `distances` is 0 for the very bits of training, and else the `Interval.distance` of the copy.
    The state `is_copy` after any step with other bits, even if the weights then come out right.
    """

    params: Table
    distances: Float[np.ndarray, "step member"]
    state: State
    is_copy: bool


def snapshots_at(
    group: Group, device: Any, steps: Sequence[int], members: Sequence[int], exact: bool | None
) -> Iterator[Snapshots]:
    """The weights at sorted `steps`, read or else recomputed, at most a block at a time."""
    indices = [group.members.index(member) for member in members]
    stored, missing = group.folder.sources(steps)
    for block, held in stored:
        yield snapshots_in(block.params(held, indices), members)
    for recomputed in recompute(group, device, missing, indices, exact):
        yield snapshots_in(recomputed.params, members, recomputed.distances)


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


def recompute(
    group: Group, device: Any, steps: Sequence[int], indices: Sequence[int], exact: bool | None
) -> Iterator[Recomputed]:
    """The weights at some sorted steps, in order. Those that follow one state share one pass."""
    for part in group.folder.split_at_states(steps):
        start, *blocks = group.folder.blocks_from_state(part[0], part[-1])
        recorded = Table.join([block.table("log") for block in blocks])
        done = 0
        is_wanted = partial(_among, part)
        for chunk in group.unroll(device, start.state(), start.last, part[-1], is_wanted):
            differs = _differs(chunk.log, recorded, indices)
            if differs.any():
                break
            count = len(chunk.params.steps)
            if count:
                yield Recomputed(
                    params=chunk.params.select(members=list(indices)),
                    distances=np.zeros((count, len(indices))),
                    state=chunk.padded_state,
                    is_copy=False,
                )
                done += count
        if done == len(part):
            continue
        if exact:
            member = group.members[indices[np.argwhere(differs)[0, 1]]]
            raise MismatchError(
                f"Step {part[done]} of member {member} has to be recomputed, and here that gives "
                "other bits than training did: the device, a library version or your own code "
                "differs. Use the setup that trained it, which run.json lists under environments."
            )
        yield from _copies(group, device, part[done:], indices, may_drift=exact is False)


def _copies(
    group: Group, device: Any, steps: Sequence[int], indices: Sequence[int], may_drift: bool
) -> Iterator[Recomputed]:
    """Each interval is measured before any of its steps is given out."""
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
        distances = np.where(differs, interval.distance[list(indices)], 0)
        far = [
            index
            for index in np.array(indices)[differs.any(axis=0)]
            if not interval.is_close[index]
        ]
        if far:
            _allow_drift(group, interval, wanted[0], far[0], may_drift)
        elif not may_drift:
            _warn_of_close_copies(group)
        is_wanted = partial(_among, wanted)
        for chunk in group.unroll(device, interval.before, interval.start, wanted[-1], is_wanted):
            if len(chunk.params.steps):
                yield Recomputed(
                    params=chunk.params.select(members=list(indices)),
                    distances=distances[np.searchsorted(wanted, chunk.params.steps)],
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


def _among(chosen: Sequence[int], steps: np.ndarray) -> np.ndarray:
    return np.isin(steps, chosen)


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
    (recomputed,) = recompute(group, device, [step], indices, exact)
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
