"""Probes in compiled form, applied to the weights of any steps and members."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes import Labelled
from jaxattn.probes.behaviour import is_added_later
from jaxattn.store import Arrays, Table
from jaxattn.training.compiling import Compiled


@dataclass(frozen=True)
class Measurer:
    """Each probe is a program of its own, so that training, phases and replays can share it.

    Each call of a program measures `lanes` pairs of a step and a member.
    """

    programs: tuple[Compiled, ...]
    lanes: int

    def result_shapes(self) -> dict[str, Labelled]:
        """Of one call, so with a first axis of lanes."""
        return _merged(program.result_shapes() for program in self.programs)

    def working_bytes(self, device: Any) -> int:
        return max(program.working_bytes(device) for program in self.programs)

    def __call__(self, device: Any, numbers: Arrays, params: Table, examples: Example) -> Table:
        """`numbers` are the members' traced settings. Spare lanes repeat the last pair."""
        if not len(params.steps):
            return Table.join([])
        pairs = np.indices(next(iter(params.values.values())).shape[:2]).reshape(2, -1)
        count, examples = pairs.shape[1], self.programs[0].placed(device, examples)
        batches: list[Any] = []
        for start in range(0, count, self.lanes):
            rows, members = pairs[:, np.minimum(np.arange(start, start + self.lanes), count - 1)]
            own = {key: array[members] for key, array in numbers.items()}
            weights = {name: array[rows, members] for name, array in params.values.items()}
            inputs = own, (weights, params.steps[rows].astype(np.int32)), examples
            found = _merged(program(device, *inputs) for program in self.programs)
            batches[-1:] = jax.device_get(batches[-1:])  # The device has the next to go on with.
            batches.append(found)
        batches[-1:] = jax.device_get(batches[-1:])
        values = {}
        for name in batches[0]:
            joined = np.concatenate([batch[name].values for batch in batches])[:count]
            values[name] = joined.reshape(len(params.steps), -1, *joined.shape[1:])
        return Table(params.steps, values, {name: got.axes for name, got in batches[0].items()})


def _merged(each: Iterable[dict[str, Labelled]]) -> dict[str, Labelled]:
    results: dict[str, Labelled] = {}
    for found in each:
        # A user's probe may have had a name before a built-in result took it.
        if repeated := {name for name in results.keys() & found.keys() if not is_added_later(name)}:
            raise InputError(
                f"Two probes both give '{min(repeated)}'. Keep one; accuracy is always recorded."
            )
        results |= found
    return dict(sorted(results.items()))
