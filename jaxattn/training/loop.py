"""Training one group: steps come in chunks, and chunks are gathered into blocks."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxattn.examples import Example
from jaxattn.store import Contents, Table
from jaxattn.training.chunks import Chunk, IsWanted
from jaxattn.training.group import Group
from jaxattn.training.recomputing import require_continuity, state_at


def train_blocks(
    group: Group,
    device: Any,
    examples: Example,
    stop: threading.Event,
    on_steps: Callable[[int], None],
) -> Iterator[Contents]:
    """Yield each block that the group lacks: all of them, the last few, or a deleted one.

    Once `stop` is set, it yields what it has trained so far, and ends. Two buffers take turns to
    hold the weights, so be done with one block before asking for the next but one.
    """
    config = group.config
    probes = group.programs.recorded_probes
    parts = []
    evaluated = np.array(config.evaluate.steps(group.first_step, config.train.steps))

    def is_wanted(steps: np.ndarray) -> np.ndarray:
        return (steps % config.checkpoint.every == 0) | np.isin(steps, evaluated)

    weights = _Weights(group)
    spare = _Weights(group)
    for chunk, ends_block in _chunks(group, device, is_wanted, stop):
        steps = chunk.log.steps
        params = chunk.params
        is_stored = params.steps % config.checkpoint.every == 0
        weights.add(params if is_stored.all() else params.select(is_stored))  # This spares a copy.
        due = params.select(np.isin(params.steps, evaluated))
        parts.append((chunk.log, group.evaluate(probes, due, examples, device)))
        on_steps(int(np.sum(steps > group.first_step)) * len(group.members))
        if ends_block:
            if steps[-1] % config.checkpoint.every:  # A block always stores its last step.
                last = group.unpad(chunk.padded_state.params)
                weights.add(Table(steps[-1:], {name: last[name][None] for name in last}))
            log, evaluations = map(Table.join, zip(*parts, strict=True))
            yield Contents(
                weights.take(), log, evaluations, group.unpad(chunk.padded_state.opt_state)
            )
            weights, spare = spare, weights
            parts = []


class _Weights:
    """The stored steps of one block, in memory that is reused, since mapping more is slow."""

    def __init__(self, group: Group) -> None:
        shapes = group.programs.state.params
        self._steps = list[int]()
        lead = group.block_length() // group.config.checkpoint.every, len(group.members)
        ends = np.cumsum([math.prod(lead) * shape.size for shape in shapes.values()])
        parts = np.split(np.empty(ends[-1], np.float32), ends[:-1])
        self._arrays = {
            name: part.reshape(*lead, *shapes[name].shape)
            for name, part in zip(shapes, parts, strict=True)
        }

    def add(self, table: Table) -> None:
        rows = slice(len(self._steps), len(self._steps) + len(table.steps))
        for name, array in table.values.items():
            self._arrays[name][rows] = array
        self._steps += table.steps.tolist()

    def take(self) -> Table:
        """Give what has been added, and begin again."""
        steps = np.array(self._steps)
        self._steps = []
        return Table(steps, {name: array[: len(steps)] for name, array in self._arrays.items()})


def _chunks(
    group: Group, device: Any, is_wanted: IsWanted, stop: threading.Event
) -> Iterator[tuple[Chunk, bool]]:
    """The chunks that fill the group's gaps, each with whether it ends a block."""
    length = group.block_length()
    for first, last in group.gaps():
        if stop.is_set():
            return
        if first == group.first_step:
            at = first
            state = group.first_state(device)
            if first == last:
                require_continuity(group, device, state, last)
            yield group.first_chunk(state), True
        else:
            at = first - 1
            state = state_at(group, device, first - 1)
        for chunk in group.unroll(device, state, at, last, is_wanted, length):
            at = int(chunk.log.steps[-1])
            is_stopping = stop.is_set()
            if at == last:
                require_continuity(group, device, chunk.padded_state, last)
            yield chunk, is_stopping or at == last or at % length == 0
            if is_stopping:
                return
