"""Measuring how closely this setup repeats training that another one did.

Another processor or library rounds otherwise, and training amplifies that. So a copy goes back to
the stored weights at each step that has them, and is compared with them there.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxattn.settings import users_classes
from jaxattn.store import Arrays, Block, State, Table
from jaxattn.training.chunks import no_steps
from jaxattn.training.group import Group

CLOSE = 1e-3  # The most that a close copy misses the stored weights by, as a share of their norm.
_ROUNDING = 2 * float(np.finfo(np.float32).eps)  # Allowed even where the weights hardly move.
# Adam turns a gradient that is only rounding, such as a key bias's, into steps of full size.
_NOISY_SHARE = 0.05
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


def intervals(
    group: Group, device: Any, state: State, start: int, end: int, last_known: Arrays | None = None
) -> Iterator[Interval]:
    """Train from `state`, which is at step `start`, to step `end`.

    If `state` is itself a copy, `last_known` has the weights that it was trained from.
    """
    known = last_known or group.unpad(state.params)
    for step, stored in _stops(group, start, end):
        logs = []
        for chunk in group.unroll(device, state, start, step, no_steps):
            logs.append(chunk.log)
        after = group.unpad(chunk.padded_state)
        distance = np.ones(len(group.members))
        is_close = np.zeros(len(group.members), bool)
        if stored is not None:
            distance, is_close = _compare(after.params, stored, known, _tolerance(group))
            after = State(stored, after.opt_state)
            known = stored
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
    group: Group, device: Any, state: State, block: Block, indices: Sequence[int]
) -> bool:
    """Whether training from `state` repeats the start of a block, but for rounding.

    Rounding has not yet grown there, so what differs is an edit.
    """
    end = min(block.first + _OPENING_STEPS - 1, block.last)
    opening = list(intervals(group, device, state, block.first - 1, end))
    log = Table.join([interval.log for interval in opening])
    recorded = block.table("log")
    differs = log.values["checksum"] != recorded.values["checksum"][: len(log.steps)]
    differing = [index for index in indices if differs[:, index].any()]
    if differing and _needs_same_bits(group, block):
        return False
    # A member on its way to NaN amplifies rounding at once, so it shows nothing.
    stays_finite = recorded.values["finite"][-1]
    judged = [index for index in indices if stays_finite[index] or index not in differing]
    moved = [index for index in judged if index in differing]
    if not all(one.is_close[moved].all() for one in opening if one.is_measured):
        return False
    recorded = recorded.select(slice(len(log.steps)), judged)
    return _logs_agree(group, log.select(members=judged).values, recorded.values)


def leads_close_to(group: Group, device: Any, rebuilt: State, block: Block) -> bool:
    """Whether a state that was trained anew leads close to the stored weights after it."""
    if _needs_same_bits(group, block):
        return False
    earlier = [one for one in group.folder.blocks() if one.last < block.first and one.has_state()]
    last_known = earlier[-1].state().params if earlier else None
    end = next_stored(group, block.first)
    (interval,) = intervals(group, device, rebuilt, block.first - 1, end, last_known)
    is_finite = interval.log.values["finite"][0] | block.table("log").values["finite"][0]
    return bool(interval.is_close[is_finite].all())


def _needs_same_bits(group: Group, block: Block) -> bool:
    """Where the block was trained, nothing rounds otherwise, so other bits show an edit."""
    return bool(users_classes(group.config.train)) and block.was_trained_here()


def _tolerance(group: Group) -> float:
    """By what share rounding may change a loss, a gradient or an update."""
    return 1e-3 if group.config.train.precision == "float32" else 3e-2


def _logs_agree(group: Group, log: Arrays, recorded: Arrays) -> bool:
    slack = dict.fromkeys([*group.config.train.terms, "gradient_norm"], 1e-5)
    slack["learning_rate"] = 1e-6 * max(config.train.learning_rate for config in group.configs)
    agree = partial(np.allclose, rtol=_tolerance(group), equal_nan=True)
    return all(
        name in recorded and agree(log[name], recorded[name], atol=slack[name]) for name in slack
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
    copy: Arrays, stored: Arrays, before: Arrays, tolerance: float
) -> tuple[Float[np.ndarray, " member"], Bool[np.ndarray, " member"]]:
    """Each member's distance from the stored weights, and whether it is close.

    The error must also be small beside how far the weights moved, or at a low learning rate any
    optimiser would pass.
    """
    weights = _flat(stored)
    with np.errstate(all="ignore"):
        errors = np.abs(_flat(copy) - weights)
        size = _norms(weights)
        move = _norms(_flat(before) - weights)
        error = _norms(errors)
        distance = np.where(error == 0, 0, np.fmin(error / size, 1))
    counted = math.ceil((1 - _NOISY_SHARE) * errors.shape[1])
    usual_error = _norms(np.partition(errors, counted - 1, axis=1)[:, :counted])
    is_rounding = usual_error <= tolerance * move + _ROUNDING * size
    return distance, (distance <= CLOSE) & is_rounding


def _flat(arrays: Arrays) -> Float[np.ndarray, "member weight"]:
    rows = [arrays[name].reshape(len(arrays[name]), -1) for name in sorted(arrays)]
    return np.concatenate(rows, axis=1)


def _norms(rows: Float[np.ndarray, "member weight"]) -> Float[np.ndarray, " member"]:
    return np.sqrt(np.einsum("mw,mw->m", rows, rows, dtype=np.float64))
