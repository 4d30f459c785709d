"""Cutting training into chunks, and bringing what is wanted of each to the host."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxattn.store import State, Table
from jaxattn.training.sizes import on_accelerator

IsWanted = Callable[[Int[np.ndarray, " step"]], Bool[np.ndarray, " step"]]


class Chunk(NamedTuple):
    """Consecutive steps of a group: the wanted ones' weights, each one's log, and the last state.

    The state stays on the device, and has any padding.
    """

    params: Table
    log: Table
    padded_state: State


def cut_into_chunks(
    start: int, end: int, most_steps: int, rows: int, is_wanted: IsWanted | None, block: int | None
) -> Iterator[tuple[Int[np.ndarray, " step"], Int[np.ndarray, " wanted"]]]:
    """Yield the steps of each chunk, and those of them whose weights are wanted.

    A chunk ends when it is as long as can be, its `rows` of weights are full, or a block ends.
    """
    while start < end:
        limit = min(end, start + most_steps)
        if block:
            limit = min(limit, (start // block + 1) * block)
        steps = np.arange(start + 1, limit + 1)
        wanted = steps[is_wanted(steps)] if is_wanted else steps
        if len(wanted) >= rows:
            wanted = wanted[:rows]
            steps = steps[steps <= wanted[-1]]
        yield steps, wanted
        start = int(steps[-1])


def rows_of(
    steps: Int[np.ndarray, " step"], wanted: Int[np.ndarray, " wanted"], most_steps: int
) -> Int[np.ndarray, " most_steps"]:
    """Each step's row of weights. One that is not wanted borrows that of the next one that is."""
    rows = np.searchsorted(wanted, steps)
    return np.pad(rows, (0, most_steps - len(steps))).astype(np.int32)


def send_to_host(rows: Any, count: int, log: Any) -> tuple[Any, Any]:
    """Begin to copy the log, and the first `count` rows of weights. A CPU has nothing to copy."""
    if not count:
        rows = {}
    elif on_accelerator() and count < jax.tree.leaves(rows)[0].shape[1]:
        rows = _first_rows(rows, count)
    return jax.copy_to_host_async((rows, log))


@partial(jax.jit, static_argnums=1)
def _first_rows(rows: Any, count: int) -> Any:
    return jax.tree.map(lambda array: array[:, :count], rows)
