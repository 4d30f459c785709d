"""Measuring each member of a group at steps of its own, with no work on the other pairs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn.analysis.step_weights import params_at
from jaxattn.examples import Example
from jaxattn.probes import Probe
from jaxattn.store import Table
from jaxattn.training.group import Group
from jaxattn.training.measurer import Snapshots

_GATHERED_BYTES = 32 * 2**20  # Enough to fill many calls of a probe, and little to hold.


def measure_scattered(
    group: Group,
    device: Any,
    probes: tuple[Probe, ...],
    steps_by_lane: Mapping[int, Collection[int]],
    examples: Example,
) -> Iterator[tuple[list[int], Table]]:
    """Yield results, a row for each lane and step that is asked for, and the lane of each row."""
    measurer = group.measurer(probes)
    enough = max(measurer.lanes, _GATHERED_BYTES // group.family.param_bytes)
    lanes: list[int] = []
    parts: list[Snapshots] = []

    def measured() -> Table:
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        return measurer.of_snapshots(device, joined, examples)

    for own_lanes, snapshots in _snapshots(group, device, steps_by_lane):
        lanes += own_lanes
        parts.append(snapshots)
        if len(lanes) >= enough:
            yield lanes, measured()
            lanes = []
            parts = []
    if lanes:
        yield lanes, measured()


def _snapshots(
    group: Group, device: Any, steps_by_lane: Mapping[int, Collection[int]]
) -> Iterator[tuple[list[int], Snapshots]]:
    lanes_at: dict[int, list[int]] = defaultdict(list)
    for lane, steps in steps_by_lane.items():
        for step in steps:
            lanes_at[step].append(lane)
    for steps in _by_stored_state(group, sorted(lanes_at)):
        read = sorted({lane for step in steps for lane in lanes_at[step]})
        for table in params_at(group, device, steps, read, exact=True):
            wanted = [lanes_at[step] for step in table.steps]
            rows = np.repeat(np.arange(len(wanted)), list(map(len, wanted)))
            lanes = np.concatenate(wanted)
            columns = np.searchsorted(read, lanes)
            snapshots = Snapshots(
                numbers={key: array[lanes] for key, array in group.numbers.items()},
                params={name: array[rows, columns] for name, array in table.values.items()},
                steps=table.steps[rows],
            )
            yield lanes.tolist(), snapshots


def _by_stored_state(group: Group, steps: Sequence[int]) -> Iterator[list[int]]:
    """Split sorted steps wherever training can start afresh, so that none is trained twice."""
    held: list[int] = []
    for block, inside in group.folder.blocks_at(steps):
        held += inside
        if block.has_state():
            yield held
            held = []
    if held:
        yield held
