"""Cutting training into chunks, and bringing what is wanted of each to the host."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxattn.store import Arrays, State, Table
from jaxattn.training.sizes import on_accelerator

IsWanted = Callable[[Int[np.ndarray, " step"]], Bool[np.ndarray, " step"]]
Whose = Mapping[int, Sequence[int]]  # By step, the indices of the members that are wanted there.
Fetch = Callable[[], Arrays]  # Waits for arrays over step and member, and gives them on the host.


class Chunk(NamedTuple):
    """Consecutive steps of a group: the wanted ones' weights, each one's log, and the last state.

    The state stays on the device, and has any padding.
    """

    params: Table
    log: Table
    padded_state: State


def all_steps(steps: Int[np.ndarray, " step"]) -> Bool[np.ndarray, " step"]:
    return np.ones(len(steps), bool)


def no_steps(steps: Int[np.ndarray, " step"]) -> Bool[np.ndarray, " step"]:
    return np.zeros(len(steps), bool)


def cut_into_chunks(
    start: int, end: int, most_steps: int, rows: int, wanted: IsWanted | Whose, block: int | None
) -> Iterator[tuple[Int[np.ndarray, " step"], Int[np.ndarray, " wanted"]]]:
    """Yield the steps of each chunk, and those of them whose weights are wanted.

    A chunk ends when it is as long as can be, its `rows` of weights are full, or a block ends.
    """
    while start < end:
        limit = min(end, start + most_steps)
        if block:
            limit = min(limit, (start // block + 1) * block)
        steps = np.arange(start + 1, limit + 1)
        is_kept = wanted(steps) if callable(wanted) else [step in wanted for step in steps]
        kept = steps[is_kept]
        if len(kept) >= rows:
            kept = kept[:rows]
            steps = steps[steps <= kept[-1]]
        yield steps, kept
        start = int(steps[-1])


def rows_of(
    steps: Int[np.ndarray, " step"], wanted: Int[np.ndarray, " wanted"], most_steps: int
) -> Int[np.ndarray, " most_steps"]:
    """Each step's row of weights. One that is not wanted borrows that of the next one that is."""
    rows = np.searchsorted(wanted, steps)
    return np.pad(rows, (0, most_steps - len(steps))).astype(np.int32)


def side_by_side(whose: Whose, steps: Sequence[int]) -> Int[np.ndarray, "step column"]:
    """The indices that are wanted at each of these steps. A short row starts over."""
    width = max((len(whose[step]) for step in steps), default=0)
    rows = [np.resize(whose[step], width) for step in steps]
    return np.array(rows, np.int32).reshape(len(steps), width)


def send_rows(weights: Any, count: int, members: int) -> Fetch:
    """Begin to copy the first `count` rows of all members. A CPU has nothing to copy."""
    if not count:
        return dict
    if on_accelerator() and count < jax.tree.leaves(weights)[0].shape[1]:
        weights = _first_rows(weights, count)
    return _sent(weights, lambda array: array[:members, :count].swapaxes(0, 1))


def send_picks(weights: Any, indices: Int[np.ndarray, "row column"]) -> Fetch:
    """Begin to copy, of each row of weights, only the members at its `indices`."""
    count = indices.size
    if not count:
        return dict
    if not on_accelerator():
        row_of = np.arange(len(indices))[:, None]
        return _sent(weights, lambda array: array[indices, row_of])
    # Their number is rounded up to a power of two, so that few shapes are compiled.
    places = np.arange(1 << (count - 1).bit_length()) % count
    rows, columns = np.unravel_index(places, indices.shape)
    picks = _picks(weights, indices[rows, columns], rows)
    return _sent(picks, lambda array: array[:count].reshape(indices.shape + array.shape[1:]))


def _sent(arrays: Any, arrange: Callable[[np.ndarray], np.ndarray]) -> Fetch:
    jax.copy_to_host_async(arrays)
    return lambda: jax.tree.map(arrange, jax.device_get(arrays))


@partial(jax.jit, static_argnums=1)
def _first_rows(weights: Any, count: int) -> Any:
    return jax.tree.map(lambda array: array[:, :count], weights)


@jax.jit
def _picks(weights: Any, indices: Int[Array, " pick"], rows: Int[Array, " pick"]) -> Any:
    return jax.tree.map(lambda array: array[indices, rows], weights)
