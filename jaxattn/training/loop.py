"""Training one group: steps come in stretches, and stretches are gathered into blocks."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxattn.examples import Example
from jaxattn.store import Contents, Table
from jaxattn.training.group import Group, Stretch
from jaxattn.training.recomputing import first_state, require_continuity


def train_blocks(
    group: Group,
    device: Any,
    examples: Example,
    stop: threading.Event,
    on_steps: Callable[[int], None],
) -> Iterator[Contents]:
    """Yield each block that the group lacks: all of them, the last few, or a deleted one.

    Once `stop` is set, it yields what it has trained so far, and ends.
    """
    config, probes, parts = group.config, group.family.recorded_probes, []
    evaluated = config.evaluate.steps(group.first_step, config.train.steps)
    for stretch, ends_block in _stretches(group, device, stop):
        steps, params = stretch.log.steps, stretch.params
        due = params.select(np.isin(steps, evaluated))
        is_stored = steps % config.checkpoint.every == 0
        is_stored[-1] |= ends_block
        stored = params if is_stored.all() else params.select(is_stored)  # This spares a copy.
        parts.append((stored, stretch.log, group.measure(device, probes, due, examples)))
        on_steps(int(np.sum(steps > group.first_step)) * len(group.members))
        if ends_block:
            params, log, evaluations = map(Table.join, zip(*parts, strict=True))
            parts.clear()
            yield Contents(params, log, evaluations, group.unpad(stretch.padded_state.opt_state))


def _stretches(group: Group, device: Any, stop: threading.Event) -> Iterator[tuple[Stretch, bool]]:
    """The stretches that fill the group's gaps, each with whether it ends a block."""
    length = group.block_length()
    for first, last in group.gaps():
        if stop.is_set():
            return
        if first == group.first_step:
            at, state = first, first_state(group, device)
            if first == last:
                require_continuity(group, device, state, last)
            yield group.first_stretch(state), True
        else:
            at, state = first - 1, group.folder.block_at(first - 1).state()
        while at < last:
            end = min(last, (at // length + 1) * length)
            for stretch in group.unroll(device, state, at, end):
                at, state = int(stretch.log.steps[-1]), stretch.padded_state
                if at == last:
                    require_continuity(group, device, state, last)
                yield stretch, (is_stopping := stop.is_set()) or at == end
                if is_stopping:
                    return
