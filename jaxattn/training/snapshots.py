"""Weights of any members at any steps, and the one loop that applies compiled probes to them."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes import Labelled
from jaxattn.runtime.compiling import Compiled
from jaxattn.store import Arrays, Table


class Snapshots(NamedTuple):
    """Each row is the weights of one of a group's members at one step.

    Attributes:
        distances: 0 for the very bits of training. For a copy, how far it is from those.
    """

    members: Int[np.ndarray, " row"]
    steps: Int[np.ndarray, " row"]
    params: Arrays
    distances: Float[np.ndarray, " row"]


def snapshots_in(
    params: Table, members: ArrayLike, distances: Float[np.ndarray, "step member"] | None = None
) -> Snapshots:
    """All of a table of weights, step by step. Its `members` may have a row for each step."""
    step_of, member_of = np.broadcast_arrays(params.steps[:, None], members)
    rows = step_of.size
    return Snapshots(
        members=member_of.flatten(),
        steps=step_of.flatten(),
        params={name: x.reshape(rows, *x.shape[2:]) for name, x in params.values.items()},
        distances=np.zeros(rows) if distances is None else distances.reshape(rows),
    )


def apply_programs(
    programs: Sequence[Compiled],
    numbers: Arrays,
    snapshots: Snapshots,
    examples: Example,
    device: Any,
) -> Table:
    """A row of results for each snapshot, with a member axis of one.

    `numbers` has each row's traced settings. The last call is filled up with its last row.
    """
    count = len(snapshots.steps)
    width = rows_per_call(programs[0])
    by_row = (numbers, snapshots.params, snapshots.steps.astype(np.int32))
    examples = programs[0].placed(device, examples)
    calls: list[Any] = []
    for start in range(0, count, width):
        rows = np.minimum(np.arange(start, start + width), count - 1)
        inputs = jax.tree.map(itemgetter(rows), by_row)
        results = _merged(program(device, *inputs, examples) for program in programs)
        if calls:
            calls[-1] = jax.device_get(calls[-1])  # The device has the next to go on with.
        calls.append(jax.copy_to_host_async(results))
    calls[-1] = jax.device_get(calls[-1])

    values = {}
    for name in calls[0]:
        joined = np.concatenate([call[name].values for call in calls])
        values[name] = joined[:count, None]
    axes = {name: result.axes for name, result in calls[0].items()}
    return Table(snapshots.steps, values, axes)


def rows_per_call(program: Compiled) -> int:
    return jax.tree.leaves(program.arguments)[0].shape[0]


def result_shapes(programs: Iterable[Compiled]) -> dict[str, Labelled]:
    """The shapes of the results for one snapshot."""

    def of_one_row(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)

    return jax.tree.map(of_one_row, _merged(program.result_shapes() for program in programs))


def require_distinct(names: Iterable[Iterable[Any]]) -> None:
    """`names` has the names of each probe's results."""
    seen: set[Any] = set()
    for of_probe in names:
        repeated = seen.intersection(of_probe)
        if repeated:
            raise InputError(
                f"Two probes both give '{min(repeated)}'. Keep one; training always records "
                "accuracy."
            )
        seen.update(of_probe)


def _merged(each: Iterable[dict[str, Labelled]]) -> dict[str, Labelled]:
    listed = list(each)
    require_distinct(listed)
    results = {name: result for of_probe in listed for name, result in of_probe.items()}
    return dict(sorted(results.items()))
