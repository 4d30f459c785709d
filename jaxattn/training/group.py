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
from jaxattn.training.chunks import Chunk, IsWanted, cuts, send_to_host
from jaxattn.training.config import Config
from jaxattn.training.programs import Families, Programs
from jaxattn.training.sizes import block_length
from jaxattn.training.snapshots import Measurer
from jaxattn.training.step.update import first_log


class Parent(NamedTuple):
    """The member of another run that a forked member continues.

    `swept` has its swept values that the fork replaced, and `state` is that at the fork's step.
    """

    member: int
    group: "Group"
    swept: dict[str, Any]
    state: State


@dataclass(frozen=True, eq=False)
class Group:
    """Each member takes one of `size` lanes. Spare lanes repeat the last member."""

    members: Sequence[int]
    configs: Sequence[Config]
    programs: Programs
    size: int
    folder: GroupFolder
    examples_index: int
    first_step: int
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
        members = manifest.groups[index].members
        size = manifest.groups[index].size
        configs = list(map(config_of, members))
        examples = manifest.members[members[0]].examples
        rest = run.group(index), examples, manifest.first_step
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
        step_bytes = self.size * self.programs.param_bytes
        return block_length(
            step_bytes, every or self.config.checkpoint.every, self.config.train.steps
        )

    def gaps(self) -> list[tuple[int, int]]:
        """The first and last step of each range that is still to be trained."""
        return list(self.folder.gaps(self.first_step, self.config.train.steps))

    def initial_state(self, device: Any) -> State:
        return self.unpad(self.programs.initialiser(self.size)(device, self._pad(self.numbers)))

    def fresh_opt_state(self, device: Any, params: Arrays) -> Arrays:
        restart = self.programs.restarter(self.size)
        return self.unpad(restart(device, *self._pad((self.numbers, params))))

    def first_chunk(self, state: State) -> Chunk:
        """`state` itself, as a chunk that holds the first step alone."""
        each = (jax.tree.map(itemgetter(lane), state.params) for lane in range(len(self.members)))
        rows = state.params, stack([first_log(self.config, params) for params in each])
        steps = np.array([self.first_step])
        rows = jax.tree.map(lambda x: x[:, None], rows)
        return self._chunk(steps, steps, rows, state)

    def unroll(
        self,
        device: Any,
        state: State,
        start: int,
        end: int,
        is_wanted: IsWanted | None = None,
        block: int | None = None,
    ) -> Iterator[Chunk]:
        """Train from `state`, which is at step `start`, to step `end`.

        Only the weights of wanted steps leave the device: by default, all. No chunk crosses a
        multiple of `block`. The device works on the next chunk while the caller has this one.
        """
        numbers, state = self._pad((self.numbers, state))
        advance = self.programs.advancer(self.size)
        data = self.programs.data_on(device)
        sent = None
        try:
            for steps, wanted, row_of in cuts(
                start, end, self.programs.chunk_size(self.size), is_wanted, block
            ):
                span = np.int32(steps[0] - 1), np.int32(len(steps))
                state, rows, log = advance(device, numbers, state, *span, row_of, data)
                ready = sent
                sent = (steps, wanted, send_to_host(rows, len(wanted), log), state)
                if ready:
                    yield self._chunk(*ready)
        except GeneratorExit:
            jax.block_until_ready(state)  # Leave no work behind.
            raise
        if sent:
            yield self._chunk(*sent)

    def measurer(self, probes: tuple[Probe, ...] | None = None) -> Measurer:
        """The compiled form of these probes, or of those that training records."""
        chosen = self.programs.recorded_probes if probes is None else probes
        return self.programs.measurer(self.size, chosen)

    def measure(
        self, device: Any, probes: tuple[Probe, ...], params: Table, examples: Example
    ) -> Table:
        """Apply probes at each (step, member) of `params`."""
        return self.measurer(probes)(device, self.numbers, params, examples)

    def unpad(self, tree: Any) -> Any:
        """Wait for these arrays, and give the members' lanes of them on the host."""
        return jax.tree.map(lambda array: array[: len(self.members)], jax.device_get(tree))

    def _pad(self, tree: Any) -> Any:
        def pad(array: Any) -> Any:
            lanes = np.minimum(np.arange(self.size), len(array) - 1)
            return array if len(array) == self.size else array[lanes]

        return jax.tree.map(pad, tree)

    def _chunk(self, steps: np.ndarray, wanted: np.ndarray, rows: Any, state: State) -> Chunk:
        def table(at: np.ndarray, arrays: Arrays) -> Table:
            return Table(at, {name: x.swapaxes(0, 1)[: len(at)] for name, x in arrays.items()})

        params, log = self.unpad(rows)
        return Chunk(table(wanted, params), table(steps, log), state)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
