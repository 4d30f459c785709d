"""Measuring each member of a group at steps of its own, with no work on the other pairs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxattn.examples import Example
from jaxattn.probes import Probe
from jaxattn.runs.step_weights import params_at
from jaxattn.store import COPY_DISTANCE, Table
from jaxattn.training.group import Group
from jaxattn.training.snapshots import Snapshots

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
    enough = max(measurer.lanes, _GATHERED_BYTES // group.programs.param_bytes)
    lanes: list[int] = []
    parts: list[Snapshots] = []
    distances: list[float] = []

    def measured() -> Table:
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        table = measurer.of_snapshots(device, joined, examples)
        return replace(table, values=table.values | {COPY_DISTANCE: np.array(distances)[:, None]})

    for own_lanes, snapshots, own_distances in _snapshots(group, device, steps_by_lane):
        lanes += own_lanes
        distances += own_distances
        parts.append(snapshots)
        if len(lanes) >= enough:
            yield lanes, measured()
            lanes = []
            parts = []
            distances = []
    if lanes:
        yield lanes, measured()


def _snapshots(
    group: Group, device: Any, steps_by_lane: Mapping[int, Collection[int]]
) -> Iterator[tuple[list[int], Snapshots, list[float]]]:
    lanes_at: dict[int, list[int]] = defaultdict(list)
    for lane, steps in steps_by_lane.items():
        for step in steps:
            lanes_at[step].append(lane)
    for steps in group.folder.split_at_states(sorted(lanes_at)):
        read = sorted({lane for step in steps for lane in lanes_at[step]})
        for table, distances in params_at(group, device, steps, read, exact=None):
            wanted = [lanes_at[step] for step in table.steps]
            rows = np.repeat(np.arange(len(wanted)), list(map(len, wanted)))
            lanes = np.concatenate(wanted)
            columns = np.searchsorted(read, lanes)
            snapshots = Snapshots(
                numbers={key: array[lanes] for key, array in group.numbers.items()},
                params={name: array[rows, columns] for name, array in table.values.items()},
                steps=table.steps[rows],
            )
            yield lanes.tolist(), snapshots, distances[rows, columns].tolist()
