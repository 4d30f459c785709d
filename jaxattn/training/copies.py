"""Measuring how closely this setup repeats training that another one did.

Another processor or library rounds otherwise, and training amplifies that. So a copy goes back to
the stored weights at each step that has them, and is compared with them there.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxattn.settings import users_classes
from jaxattn.store import Arrays, Block, State, Table
from jaxattn.training.group import Group

# A close copy misses the stored weights by no more than this share of their norm,
CLOSE = 1e-3
# and this share of how far they moved, which an edit to training exceeds at any learning rate.
_SHARE_OF_MOVE = 1e-2
_ROUNDING = 2 * float(np.finfo(np.float32).eps)  # Allowed even where the weights hardly move.
_OPENING_STEPS = 8
_STEPS_PER_READ = 64


class Interval(NamedTuple):
    """Training from the step `start` to the next one that is stored, or else to where it stops.

    Attributes:
        before: The state at `start`.
        after: The state at `end`, with the stored weights if there are any.
        log: What was logged on the way.
        is_measured: Whether `end` has stored weights to compare with.
        distance: How far each member was from them, as a share of their norm. It is at most 1,
            and is 1 if it could not be measured.
        is_close: Whether rounding accounts for that.
    """

    start: int
    end: int
    before: State
    after: State
    log: Table
    is_measured: bool
    distance: Float[np.ndarray, " member"]
    is_close: Bool[np.ndarray, " member"]


def intervals(group: Group, device: Any, state: State, start: int, end: int) -> Iterator[Interval]:
    """Train from `state`, which is at step `start`, to step `end`."""
    for step, stored in _stops(group, start, end):
        logs = []
        for stretch in group.unroll(device, state, start, step, no_steps):
            logs.append(stretch.log)
        after = group.unpad(stretch.padded_state)
        distance = np.ones(len(group.members))
        is_close = np.zeros(len(group.members), bool)
        if stored is not None:
            distance, is_close = _compare(after.params, stored, group.unpad(state.params))
            after = State(stored, after.opt_state)
        yield Interval(
            start=start,
            end=step,
            before=state,
            after=after,
            log=Table.join(logs),
            is_measured=stored is not None,
            distance=distance,
            is_close=is_close,
        )
        start = step
        state = after


def no_steps(steps: np.ndarray) -> np.ndarray:
    return np.zeros(len(steps), bool)


def next_stored(group: Group, step: int) -> int:
    """The first stored step from `step` on, or `step` itself if training leads to none."""
    first = step
    for block in group.folder.blocks():
        if block.first <= first <= block.last:
            stored, _ = group.folder.sources(range(first, block.last + 1))
            if stored:
                return min(steps[0] for _, steps in stored)
            first = block.last + 1
    return step


def opens_alike(
    group: Group, device: Any, state: State, block: Block, lanes: Sequence[int]
) -> bool:
    """Whether training from `state` repeats the start of a block, but for rounding.

    Rounding has not yet grown there, so what differs is an edit. On the very setup that trained the
    block, nothing rounds otherwise, and the user's own training code must give the same bits.
    """
    end = min(block.first + _OPENING_STEPS - 1, block.last)
    opening = list(intervals(group, device, state, block.first - 1, end))
    log = Table.join([interval.log for interval in opening]).select(members=list(lanes)).values
    recorded = block.table("log").select(slice(end - block.first + 1), list(lanes)).values
    if np.array_equal(log["checksum"], recorded["checksum"]):
        return _logs_agree(group, log, recorded)
    if users_classes(group.config.train) and block.was_trained_here():
        return False
    # A member on its way to NaN amplifies rounding at once.
    stays_finite = block.table("log").values["finite"][-1]
    judged = [lane for lane in lanes if stays_finite[lane]]
    if not all(one.is_close[judged].all() for one in opening if one.is_measured):
        return False
    columns = stays_finite[list(lanes)]
    log = {name: rows[:, columns] for name, rows in log.items()}
    recorded = {name: rows[:, columns] for name, rows in recorded.items()}
    return _logs_agree(group, log, recorded)


def _logs_agree(group: Group, log: Arrays, recorded: Arrays) -> bool:
    slack = dict.fromkeys([*group.config.train.terms, "gradient_norm"], 1e-5)
    slack["learning_rate"] = 1e-6 * max(config.train.learning_rate for config in group.configs)
    return all(
        name in recorded
        and np.allclose(log[name], recorded[name], rtol=1e-3, atol=slack[name], equal_nan=True)
        for name in slack
    )


def _stops(group: Group, start: int, end: int) -> Iterator[tuple[int, Arrays | None]]:
    """Each stored step after `start` with its weights, and `end` even if it has none."""
    sources, missing = group.folder.sources(range(start + 1, end + 1))
    holders = {step: block for block, steps in sources for step in steps}
    for block, held in groupby(sorted(holders), holders.__getitem__):
        steps = list(held)
        for at in range(0, len(steps), _STEPS_PER_READ):
            table = block.params(steps[at : at + _STEPS_PER_READ], range(len(group.members)))
            for row, step in enumerate(table.steps.tolist()):
                yield step, {name: array[row] for name, array in table.values.items()}
    if end in missing:
        yield end, None


def _compare(
    copy: Arrays, stored: Arrays, before: Arrays
) -> tuple[Float[np.ndarray, " member"], Bool[np.ndarray, " member"]]:
    with np.errstate(all="ignore"):
        size = _norms(stored)
        error = _norms({name: copy[name] - stored[name] for name in stored})
        move = _norms({name: before[name] - stored[name] for name in stored})
        allowed = np.minimum(CLOSE * size, _SHARE_OF_MOVE * move + _ROUNDING * size)
        distance = np.where(error == 0, 0, np.fmin(error / size, 1))
    return distance, error <= allowed


def _norms(arrays: Arrays) -> Float[np.ndarray, " member"]:
    rows = (array.reshape(len(array), -1) for array in arrays.values())
    return np.sqrt(sum(np.square(row, dtype=np.float64).sum(axis=1) for row in rows))
