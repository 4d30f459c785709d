"""How much disk and memory a run needs, and whether this machine has it."""

import math
import shutil
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import psutil
from rich.filesize import decimal

from jaxattn.errors import InputError
from jaxattn.runtime.compiling import Compiled, size_in_bytes
from jaxattn.runtime.memory import available_memory, memory_of, require_memory
from jaxattn.runtime.workers import in_parallel
from jaxattn.tasks.own_data import OwnData
from jaxattn.training.group import Group
from jaxattn.training.snapshots import result_shapes

# Measured: Orbax's metadata and the folders of a block, and its entries for each array.
_BLOCK_OVERHEAD = 8_000
_ARRAY_OVERHEAD = 800
_LOG_BYTES = 14  # Per member and step, compressed.
_EXAMPLE_BYTES = 3  # Per token, compressed, with its text.
_RUNTIME_BYTES = 150 * 10**6  # Orbax, the plotting library and their threads, loaded later.


def disk_bytes(groups: Sequence[Group], every: int | None = None, todo: bool = False) -> int:
    """The size of the whole run or of what is still `todo`, under its own `every` or another."""
    known: dict[Hashable, int] = {}

    def size_of(group: Group) -> int:  # A large sweep has thousands of groups that are alike.
        config = group.config
        spans = tuple(group.gaps() if todo else [(group.first_step, config.train.steps)])
        schedules = config.train.steps, config.checkpoint, config.evaluate
        key = group.programs, group.size, len(group.members), schedules, spans
        if key not in known:
            known[key] = _group_bytes(group, every, spans)
        return known[key]

    total = sum(map(size_of, groups))
    sets = {
        group.examples_index: math.prod(group.programs.example_shapes.tokens.shape)
        for group in groups
    }
    own = {group.config.task.data for group in groups if isinstance(group.config.task, OwnData)}
    copies = sum(size_in_bytes(data.encoded.arrays) for data in own)
    return total + (0 if todo else _EXAMPLE_BYTES * sum(sets.values()) + copies)


def _group_bytes(group: Group, every: int | None, spans: Sequence[tuple[int, int]]) -> int:
    config = group.config
    members = len(group.members)
    state = group.programs.state
    every = every or config.checkpoint.every
    length = group.block_length(every)
    last_step = config.train.steps
    block = _BLOCK_OVERHEAD + _ARRAY_OVERHEAD * sum(map(len, state))
    block += members * size_in_bytes(state.opt_state)
    evaluated = config.evaluate.steps(group.first_step, last_step)

    total = 0.0
    evaluation = _evaluation_bytes(group)
    for first, last in spans:
        ends = {last, first} if first == group.first_step else {last}
        blocks = _multiples(length, first, last) + sum(end % length > 0 for end in ends)
        stored = _multiples(every, first, last) + sum(end % every > 0 for end in ends)
        evaluations = sum(first <= step <= last for step in evaluated)
        per_member = stored * group.programs.param_bytes + (last - first + 1) * _LOG_BYTES
        total += blocks * block + members * (per_member + evaluations * evaluation)
    return round(total)


def _multiples(of: int, first: int, last: int) -> int:
    return last // of - (first - 1) // of


def _evaluation_bytes(group: Group) -> float:
    """Of one member at one step. Booleans compress to little more than a bit each."""
    total = 0.0
    for result in result_shapes(group.probe_programs()).values():
        total += size_in_bytes(result) / (7 if result.values.dtype == bool else 1)
    return total


def by_compilation(groups: Sequence[Group]) -> list[Group]:
    """Of the groups that share their compiled code, the last."""
    return list({(group.programs, group.size): group for group in groups}.values())


def every_within(groups: Sequence[Group], most_bytes: float) -> int | None:
    """The least round `checkpoint.every` with which the whole run takes no more than this."""
    longest = max(group.config.train.steps for group in groups)
    rounds = (lead * 10**power for power in range(len(str(longest)) + 1) for lead in (1, 2, 5))
    return next((every for every in rounds if disk_bytes(groups, every) <= most_bytes), None)


def require_disk(groups: Sequence[Group], near: Path) -> None:
    free = shutil.disk_usage(near).free
    needed = disk_bytes(groups, todo=True)
    if needed <= free:
        return
    fitting = every_within(groups, 0.9 * free)
    hint = f"A new run would fit with checkpoint.every={fitting}."
    raise InputError(
        f"This run needs {decimal(needed)} of disk and {near} has {decimal(free)} free. "
        + (hint if fitting else "No checkpoint.every is enough: free space or sweep fewer members.")
    )


def require_room_for_weights(groups: Sequence[Group]) -> None:
    """A quick refusal, before anything is compiled or allocated."""
    needed = max(2 * one.size * size_in_bytes(one.programs.state) for one in by_compilation(groups))
    _require_memory(needed, available_memory())


def plan_memory(groups: Sequence[Group], devices: Sequence[Any]) -> tuple[int, int]:
    """The peak memory, and how many groups can train at once. Call it once all is compiled."""
    if not groups:
        return psutil.Process().memory_info().rss, 1
    device = devices[0]
    on_device = max(_device_bytes(group, device) for group in by_compilation(groups))
    per_group = max(map(_buffer_bytes, groups))
    if device.platform == "cpu":
        per_group += on_device
    else:
        _require_memory(on_device, min(map(memory_of, devices)))
    available = available_memory() - _RUNTIME_BYTES
    _require_memory(per_group, available)
    at_once = min(len(devices), len(groups), available // per_group)
    return psutil.Process().memory_info().rss + _RUNTIME_BYTES + at_once * per_group, at_once


def _device_bytes(group: Group, device: Any) -> int:
    """One chunk runs, and the state and rows of the one before are still being read."""
    programs = group.programs
    size = group.size
    _, rows = programs.chunk_size(size)
    held = size_in_bytes(programs.state) + rows * programs.param_bytes
    functions = [programs.advance(size), *group.probe_programs()]
    return size * held + max(function.working_bytes(device) for function in functions)


def _buffer_bytes(group: Group) -> int:
    """A block's chunks, the block that they are joined into, and the one being written."""
    programs = group.programs
    steps = group.config.train.steps
    stored = max(1, min(group.block_length(), steps) // group.config.checkpoint.every)
    block = stored * programs.param_bytes + size_in_bytes(programs.state.opt_state)
    return 3 * len(group.members) * block


def _require_memory(needed: int, available: int) -> None:
    hint = "Lower train.group_size, train.batch or the size of the model."
    require_memory("One group", needed, available, hint)


def plan_replay(
    programs: Sequence[Sequence[Compiled]], counts: Sequence[int], devices: Sequence[Any]
) -> Sequence[Any]:
    """The devices that can replay at once. Each list of programs is applied to so many rows."""
    results = 0
    for of_group, count in zip(programs, counts, strict=True):
        results += count * size_in_bytes(result_shapes(of_group))
    results *= 3  # They are copied as they are joined into one dataset.
    hint = "Choose fewer steps or members, or fewer or shorter examples."
    require_memory("This replay", results, available_memory(), hint)
    # Compiled side by side, since a sweep may have many shapes.
    distinct = dict.fromkeys(program for of_group in programs for program in of_group)
    needs = in_parallel(lambda program, _: program.working_bytes(devices[0]), list(distinct))
    if devices[0].platform != "cpu":
        return devices
    return devices[: max(1, (available_memory() - results) // max([1, *needs]))]
