"""Probes in compiled form, applied to the weights of any steps and members."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes import Labelled
from jaxattn.runtime.compiling import Compiled
from jaxattn.store import Arrays, Table


class Snapshots(NamedTuple):
    """Each row is some member at some step: its traced settings, its weights, and that step."""

    numbers: Arrays
    params: Arrays
    steps: Int[np.ndarray, " row"]


@dataclass(frozen=True)
class Measurer:
    """Each probe is a program of its own, so that training, phases and replays can share it.

    Each call of a program measures `lanes` snapshots.
    """

    programs: tuple[Compiled, ...]
    lanes: int

    def result_shapes(self) -> dict[str, Labelled]:
        """Of one call, so with a first axis of lanes."""
        return _merged(program.result_shapes() for program in self.programs)

    def working_bytes(self, device: Any) -> int:
        return max(program.working_bytes(device) for program in self.programs)

    def __call__(self, device: Any, numbers: Arrays, params: Table, examples: Example) -> Table:
        """Measure each member at each step. `numbers` are the members' traced settings."""
        if not len(params.steps):
            return Table.join([])
        grid = next(iter(params.values.values())).shape[:2]
        rows, members = np.indices(grid).reshape(2, -1)
        snapshots = Snapshots(
            numbers={key: array[members] for key, array in numbers.items()},
            params={name: x.reshape(-1, *x.shape[2:]) for name, x in params.values.items()},
            steps=params.steps[rows],
        )
        flat = self.of_snapshots(device, snapshots, examples)
        values = {name: x.reshape(*grid, *x.shape[2:]) for name, x in flat.values.items()}
        return Table(params.steps, values, flat.axes)

    def of_snapshots(self, device: Any, snapshots: Snapshots, examples: Example) -> Table:
        """A row for each snapshot, with a member axis of one. Spare lanes repeat the last."""
        count = len(snapshots.steps)
        examples = self.programs[0].placed(device, examples)
        batches: list[Any] = []
        for start in range(0, count, self.lanes):
            rows = np.minimum(np.arange(start, start + self.lanes), count - 1)
            numbers, params, steps = jax.tree.map(itemgetter(rows), snapshots)
            inputs = numbers, (params, steps.astype(np.int32)), examples
            found = _merged(program(device, *inputs) for program in self.programs)
            batches[-1:] = jax.device_get(batches[-1:])  # The device has the next to go on with.
            batches.append(jax.copy_to_host_async(found))
        batches[-1:] = jax.device_get(batches[-1:])
        values = {
            name: np.concatenate([batch[name].values for batch in batches])[:count, None]
            for name in batches[0]
        }
        return Table(snapshots.steps, values, {name: got.axes for name, got in batches[0].items()})


def _merged(each: Iterable[dict[str, Labelled]]) -> dict[str, Labelled]:
    results: dict[str, Labelled] = {}
    for found in each:
        repeated = results.keys() & found.keys()
        if repeated:
            raise InputError(
                f"Two probes both give '{min(repeated)}'. Keep one; accuracy is always recorded."
            )
        results |= found
    return dict(sorted(results.items()))
