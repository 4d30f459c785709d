"""Cutting training into chunks, and bringing what is wanted of each to the host."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxattn.store import State, Table
from jaxattn.training.sizes import ChunkSize, on_accelerator

IsWanted = Callable[[Int[np.ndarray, " step"]], Bool[np.ndarray, " step"]]


class Chunk(NamedTuple):
    """Consecutive steps of a group: the wanted ones' weights, each one's log, and the last state.

    The state stays on the device, and has any padding.
    """

    params: Table
    log: Table
    padded_state: State


class Cut(NamedTuple):
    """The `steps` of one chunk, those that are `wanted`, and each one's row of weights."""

    steps: Int[np.ndarray, " step"]
    wanted: Int[np.ndarray, " wanted"]
    row_of: Int[np.ndarray, " capacity"]


def cuts(
    start: int, end: int, size: ChunkSize, is_wanted: IsWanted | None, block: int | None
) -> Iterator[Cut]:
    """A chunk ends when it is as long as can be, its rows are full, or a block ends."""
    while start < end:
        limit = min(end, start + size.steps, (start // block + 1) * block if block else end)
        steps = np.arange(start + 1, limit + 1)
        wanted = (steps[is_wanted(steps)] if is_wanted else steps)[: size.rows]
        steps = steps[steps <= wanted[-1]] if len(wanted) == size.rows else steps
        # A step that is not wanted borrows the row of the next one that is.
        row_of = np.pad(np.searchsorted(wanted, steps), (0, size.steps - len(steps)))
        yield Cut(steps, wanted, row_of.astype(np.int32))
        start = int(steps[-1])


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
