"""Training one group: steps come in chunks, and chunks are gathered into blocks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxattn.examples import Example
from jaxattn.store import Contents, EvaluationSet, Table
from jaxattn.training.chunks import Chunk, IsWanted
from jaxattn.training.group import Group
from jaxattn.training.recomputing import require_continuity, state_at
from jaxattn.training.sets.judged import evaluate_sets


def train_blocks(
    group: Group,
    device: Any,
    examples: Example,
    sets: Sequence[EvaluationSet],
    stop: threading.Event,
    on_steps: Callable[[int], None],
) -> Iterator[Contents]:
    """Yield each block that the group lacks: all of them, the last few, or a deleted one.

    Once `stop` is set, it yields what it has trained so far, and ends.
    """
    config = group.config
    every = config.checkpoint.every
    probes = group.programs.recorded_probes
    evaluated = np.array(config.evaluate.steps(group.first_step, config.train.steps))

    def is_wanted(steps: np.ndarray) -> np.ndarray:
        return (steps % every == 0) | np.isin(steps, evaluated)

    weights = []
    logs = []
    evaluations = []
    on_sets = []
    for chunk, ends_block in _chunks(group, device, is_wanted, stop):
        steps = chunk.log.steps
        params = chunk.params
        is_stored = params.steps % every == 0
        weights.append(params if is_stored.all() else params.select(is_stored))  # Spares a copy.
        logs.append(chunk.log)
        due = params.select(np.isin(params.steps, evaluated))
        evaluations.append(group.evaluate(probes, due, examples, device))
        on_sets.append(evaluate_sets(group, sets, due, device))
        on_steps(int(np.sum(steps > group.first_step)) * len(group.members))
        if not ends_block:
            continue

        if steps[-1] % every:  # A block always stores its last step.
            last = group.unpad(chunk.padded_state.params)
            weights.append(Table(steps[-1:], {name: last[name][None] for name in last}))
        block = Contents(
            params=Table.join(weights),
            log=Table.join(logs),
            evaluations=Table.join(evaluations),
            opt_state=group.unpad(chunk.padded_state.opt_state),
            sets=Table.join(on_sets),
        )
        weights = []
        logs = []
        evaluations = []
        on_sets = []
        yield block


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
