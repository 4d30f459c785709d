"""A group: members that train side by side under one vmap. Training, replay and forks share it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxattn.examples import Example
from jaxattn.probes import Probe
from jaxattn.runtime.compiling import Compiled, Memo
from jaxattn.store import Arrays, GroupFolder, Manifest, RunFolder, State, Table
from jaxattn.store.migrations import upgraded_state
from jaxattn.training.chunks import (
    Chunk,
    Fetch,
    IsWanted,
    Whose,
    all_steps,
    cut_into_chunks,
    rows_of,
    send_picks,
    send_rows,
    side_by_side,
)
from jaxattn.training.config import Config
from jaxattn.training.programs import Programs
from jaxattn.training.sizes import block_length
from jaxattn.training.snapshots import Snapshots, apply_programs, snapshots_in
from jaxattn.training.step.update import first_log


@dataclass(frozen=True, eq=False)
class Group:
    """The vmap has `size` places. Any that the members leave over repeat the last member.

    Attributes:
        members: Their ids in the run. A member's *index* is its place in this list.
        parent_states: In a fork that is yet to begin, the state from which each member goes on.
            Its `opt_state` is empty if the optimiser starts afresh.
    """

    members: Sequence[int]
    configs: Sequence[Config]
    programs: Programs
    size: int
    folder: GroupFolder
    examples_index: int
    first_step: int
    parent_states: Sequence[State] = ()

    @classmethod
    def of(
        cls,
        run: RunFolder,
        manifest: Manifest,
        number: int,
        config_of: Callable[[int], Config],
        memo: Memo,
    ) -> "Group":
        """The group that a run's manifest lists at `number`."""
        members = manifest.groups[number].members
        configs = list(map(config_of, members))
        return cls(
            members=members,
            configs=configs,
            programs=Programs.of(configs[0], memo),
            size=manifest.groups[number].size,
            folder=run.group(number),
            examples_index=manifest.members[members[0]].examples,
            first_step=manifest.first_step(number),
        )

    @property
    def config(self) -> Config:
        """For the settings that a group has in common: its shapes, length and schedules."""
        return self.configs[0]

    @cached_property
    def numbers(self) -> Arrays:
        return stack([config.numbers() for config in self.configs])

    @cached_property
    def once(self) -> Memo:
        return Memo()

    @property
    def check_key(self) -> tuple:
        """Under this key, a memo notes that the user's code still gives what the group stored."""
        return "checked", self.folder.path, self.programs

    def block_length(self, every: int | None = None) -> int:
        """Blocks end at multiples of this, which is a multiple of `checkpoint.every`."""
        step_bytes = self.size * self.programs.param_bytes
        every = every or self.config.checkpoint.every
        return block_length(step_bytes, every, self.config.train.steps)

    def gaps(self) -> list[tuple[int, int]]:
        """The first and last step of each range that is still to be trained."""
        return list(self.folder.gaps(self.first_step, self.config.train.steps))

    def initial_state(self, device: Any) -> State:
        initialise = self.programs.initialise(self.size)
        return self.unpad(initialise(device, self._pad(self.numbers)))

    def first_state(self, device: Any) -> State:
        """The state at `first_step`: a new one, or in a fork the parents'."""
        if not self.parent_states:
            return self.initial_state(device)
        states = list(self.parent_states)
        if not all(state.opt_state for state in states):
            # Some optimisers copy the weights into their state, so it is made from the parents'.
            params = stack([state.params for state in states])
            restart = self.programs.restart(self.size)
            fresh = restart(device, self._pad(self.numbers), self._pad(params))
            for index, state in enumerate(states):
                if not state.opt_state:
                    states[index] = State(state.params, unstack(self.unpad(fresh), index))
        return stack(states)

    def first_chunk(self, state: State) -> Chunk:
        """`state` itself, as a chunk that holds the first step alone."""
        indices = range(len(self.members))
        log = stack([first_log(self.config, unstack(state.params, index)) for index in indices])
        params, log = jax.tree.map(lambda array: array[None], self.unpad((state.params, log)))
        steps = np.array([self.first_step])
        return Chunk(Table(steps, params), Table(steps, log), state)

    def unroll(
        self,
        device: Any,
        state: State,
        start: int,
        end: int,
        wanted: IsWanted | Whose = all_steps,
        block: int | None = None,
    ) -> Iterator[Chunk]:
        """Train from `state`, which is at step `start`, to step `end`.

        Only the `wanted` weights leave the device: all members' at the steps that a function
        picks, or those that a mapping names, `side_by_side`. No chunk crosses a multiple of
        `block`. The device works on the next chunk while the caller has this one.
        """
        numbers = self._pad(self.numbers)
        state = self._pad(upgraded_state(state, self.programs.state.opt_state))
        advance = self.programs.advance(self.size)
        data = self.programs.data_on(device)
        most_steps, rows = self.programs.chunk_size(self.size)
        sent = None
        try:
            for steps, kept in cut_into_chunks(start, end, most_steps, rows, wanted, block):
                before = np.int32(steps[0] - 1)
                count = np.int32(len(steps))
                row_of = rows_of(steps, kept, most_steps)
                state, weights, log = advance(device, numbers, state, before, count, row_of, data)
                if callable(wanted):
                    fetch = send_rows(weights, len(kept), len(self.members))
                else:
                    fetch = send_picks(weights, side_by_side(wanted, kept.tolist()))
                ready = sent
                sent = (steps, jax.copy_to_host_async(log), kept, fetch, state)
                if ready:
                    yield self._chunk(*ready)
        except GeneratorExit:
            jax.block_until_ready(state)  # Leave no work behind.
            raise
        if sent:
            yield self._chunk(*sent)

    def probe_programs(
        self, probes: Sequence[Probe] | None = None, examples: Example | None = None
    ) -> list[Compiled]:
        """The compiled form of these probes, or of those that training records."""
        chosen = self.programs.recorded_probes if probes is None else probes
        return [self.programs.probe(probe, self.size, examples) for probe in chosen]

    def apply(
        self, probes: Sequence[Probe], snapshots: Snapshots, examples: Example, device: Any
    ) -> Table:
        """A row of results for each snapshot, with a member axis of one."""
        index_of = {member: index for index, member in enumerate(self.members)}
        indices = [index_of[member] for member in snapshots.members]
        numbers = {key: array[indices] for key, array in self.numbers.items()}
        return apply_programs(
            self.probe_programs(probes, examples), numbers, snapshots, examples, device
        )

    def evaluate(
        self, probes: Sequence[Probe], params: Table, examples: Example, device: Any
    ) -> Table:
        """The results of all members, at each step of `params`."""
        if not len(params.steps):
            return Table.join([])
        rows = self.apply(probes, snapshots_in(params, self.members), examples, device)
        return rows.by_step(len(self.members))

    def unpad(self, tree: Any) -> Any:
        """Wait for these arrays, and give the members' part of them on the host."""
        return jax.tree.map(lambda array: array[: len(self.members)], jax.device_get(tree))

    def _pad(self, tree: Any) -> Any:
        def pad(array: Any) -> Any:
            if len(array) == self.size:
                return array
            return array[np.minimum(np.arange(self.size), len(array) - 1)]

        return jax.tree.map(pad, tree)

    def _chunk(
        self, steps: np.ndarray, log: Arrays, kept: np.ndarray, fetch: Fetch, state: State
    ) -> Chunk:
        rows = {name: x.swapaxes(0, 1)[: len(steps)] for name, x in self.unpad(log).items()}
        return Chunk(Table(kept, fetch()), Table(steps, rows), state)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Any, index: int) -> Any:
    return jax.tree.map(itemgetter(index), tree)
