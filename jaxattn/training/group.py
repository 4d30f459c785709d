"""A group: members that train side by side under one vmap. Training, replay and forks share it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.examples import Example
from jaxattn.probes import Probe
from jaxattn.store import Arrays, GroupFolder, Manifest, RunFolder, State, Table
from jaxattn.training.compiling import Compiled
from jaxattn.training.config import Config
from jaxattn.training.family import Families, Family
from jaxattn.training.step import first_log

_BLOCK_BYTES = 32 * 2**20
_BLOCK_STEPS = 256  # Or `checkpoint.every`, if more. Bounds what a kill loses, and recomputing.


class Stretch(NamedTuple):
    """Some consecutive steps of a group, and its state after them, with any padding."""

    params: Table
    log: Table
    padded_state: State


class Parent(NamedTuple):
    """The member of another run that a forked member continues.

    `swept` has its swept values that the fork replaced. `exact` is as in `Run.params`.
    """

    member: int
    group: "Group"
    swept: dict[str, Any]
    exact: bool


@dataclass(frozen=True, eq=False)
class Group:
    """Each member takes one of `size` lanes. Spare lanes repeat the last member."""

    members: Sequence[int]
    configs: Sequence[Config]
    family: Family
    size: int
    folder: GroupFolder
    examples_index: int
    first_step: int
    earlier_releases: Sequence[str]
    parents: Sequence[Parent] = ()

    @classmethod
    def of(
        cls,
        run: RunFolder,
        manifest: Manifest,
        index: int,
        config_of: Callable[[int], Config],
        families: Families,
    ) -> "Group":
        """The group that a run's manifest lists at `index`."""
        members, size = manifest.groups[index].members, manifest.groups[index].size
        configs, examples = list(map(config_of, members)), manifest.members[members[0]].examples
        rest = run.group(index), examples, manifest.first_step, manifest.earlier_releases
        return cls(members, configs, families.of(configs[0]), size, *rest)

    @property
    def config(self) -> Config:
        """For the settings that a group has in common: its shapes, length and schedules."""
        return self.configs[0]

    @cached_property
    def numbers(self) -> Arrays:
        return stack([config.numbers() for config in self.configs])

    def block_length(self, every: int | None = None) -> int:
        """Blocks end at multiples of this, which is a multiple of `checkpoint.every`."""
        every = every or self.config.checkpoint.every
        step_bytes = self.size * self.family.param_bytes
        return every * max(1, min(_BLOCK_STEPS // every, _BLOCK_BYTES // step_bytes))

    def gaps(self) -> list[tuple[int, int]]:
        """The first and last step of each range that is still to be trained."""
        return list(self.folder.gaps(self.first_step, self.config.train.steps))

    def initial_state(self, device: Any) -> State:
        return self.unpad(self.family.initialiser(self.size)(device, self._pad(self.numbers)))

    def fresh_opt_state(self, device: Any, params: Arrays) -> Arrays:
        restart = self.family.restarter(self.size)
        return self.unpad(restart(device, *self._pad((self.numbers, params))))

    def first_stretch(self, state: State) -> Stretch:
        """`state` itself, as a stretch that holds the first step alone."""
        each = (jax.tree.map(itemgetter(lane), state.params) for lane in range(len(self.members)))
        rows = state.params, stack([first_log(self.config, params) for params in each])
        rows = jax.tree.map(lambda array: array[:, None], rows)
        return self._stretch(np.array([self.first_step]), rows, state)

    def unroll(self, device: Any, state: State, start: int, end: int) -> Iterator[Stretch]:
        """Train from `state`, which is at step `start`, to step `end`."""
        numbers, state = self._pad((self.numbers, state))
        advance, capacity = self.family.advancer(self.size), self.family.capacity(self.size)
        data = self.family.data_on(device)
        for at in range(start, end, capacity):
            count = min(capacity, end - at)
            state, rows = advance(device, numbers, state, np.int32(at), np.int32(count), data)
            yield self._stretch(np.arange(at + 1, at + count + 1), rows, state)

    def measurer(self, probes: tuple[Probe, ...] | None = None) -> Compiled:
        """The compiled form of these probes, or of those that training records."""
        chosen = self.family.recorded_probes if probes is None else probes
        return self.family.measurer(self.size, chosen)

    def measure(
        self, device: Any, probes: tuple[Probe, ...], params: Table, examples: Example
    ) -> Table:
        """Apply probes at each (step, member) of `params`, filling the lanes with such pairs."""
        pairs = np.indices((len(params.steps), len(self.members))).reshape(2, -1)
        compiled, batches = self.measurer(probes), []
        for start in range(0, pairs.shape[1], self.size):
            rows, lanes = pairs[:, start : start + self.size]
            numbers = {key: array[lanes] for key, array in self.numbers.items()}
            weights = {name: array[rows, lanes] for name, array in params.values.items()}
            steps = params.steps[rows].astype(np.int32)
            results = compiled(device, *self._pad((numbers, (weights, steps))), examples)
            batches.append(jax.device_get(results))
        if not batches:
            return Table.join([])
        values = {}
        for name in batches[0]:
            joined = np.concatenate([batch[name].values for batch in batches])[: pairs.shape[1]]
            values[name] = joined.reshape(len(params.steps), -1, *joined.shape[1:])
        return Table(params.steps, values, {name: got.axes for name, got in batches[0].items()})

    def unpad(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: np.asarray(array)[: len(self.members)], tree)

    def _pad(self, tree: Any) -> Any:
        def pad(array: Any) -> Any:
            lanes = np.minimum(np.arange(self.size), len(array) - 1)
            return array if len(array) == self.size else array[lanes]

        return jax.tree.map(pad, tree)

    def _stretch(self, steps: np.ndarray, rows: Any, state: State) -> Stretch:
        params, log = jax.tree.map(lambda x: x.swapaxes(0, 1)[: len(steps)], self.unpad(rows))
        return Stretch(Table(steps, params), Table(steps, log), state)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
