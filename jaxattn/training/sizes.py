"""How many members make a group, and how many steps a chunk and a block, on this platform.

A CPU shares the host's memory, and is fastest on what fits its cache. An accelerator is fastest on
wide groups, and when it seldom waits for the host.
"""

import math
from collections.abc import Callable

import jax

MOST_WIDTH = 1024
_MOST_CPU_WIDTH = 4
_MOST_MEASURED_AT_ONCE = 32
_LEAST_BLOCK_STEPS = 64  # On an accelerator, if they fit in `_LARGEST_BLOCK`.
_MEBIBYTE = 2**20
_LARGEST_BLOCK = 2048 * _MEBIBYTE
_USUAL_MEMORY = 16 * 2**30  # For an allocator that does not tell.


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def device_memory() -> int:
    """An accelerator's memory, rounded down to a power of two so that sizes seldom vary with it."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or _USUAL_MEMORY
    return 1 << (limit.bit_length() - 1)


def chunk_size(step_bytes: int) -> tuple[int, int]:
    """The most steps in one call of the compiled loop, and of how many it keeps the weights.

    The group's weights take `step_bytes`. Ctrl-C is heard only between chunks.
    """
    if not on_accelerator():
        rows = _within(8 * _MEBIBYTE // step_bytes, 128)
        return rows, rows
    steps = _within(2**38 // step_bytes, 1024)
    return steps, _within(device_memory() // 128 // step_bytes, steps)


def block_length(step_bytes: int, every: int, run_steps: int) -> int:
    """A multiple of `every`. It bounds what a kill loses, and what recomputing a step takes."""
    steps, size = (4096, 256 * _MEBIBYTE) if on_accelerator() else (256, 32 * _MEBIBYTE)
    if every == 1 and run_steps > 4 * steps:  # Each save takes Orbax a tenth of a second or more.
        steps = 2 * steps
        size = 2 * size
    if on_accelerator():  # The optimiser's state, which every block has, weighs two or more steps.
        size = max(size, min(_LEAST_BLOCK_STEPS // every * step_bytes, _LARGEST_BLOCK))
    return every * _within(size // step_bytes, steps // every)


def measured_at_once(width: int) -> int:
    """How many snapshots a probe takes at once, for a group of this width.

    A CPU is fastest on one. An accelerator is full at a few dozen, and further rows would only be
    wasted whenever few snapshots are asked for.
    """
    if not on_accelerator():
        return 1
    calls = math.ceil(width / _MOST_MEASURED_AT_ONCE)
    return math.ceil(width / calls)


def is_worth_keeping(width: int) -> bool:
    """Whether new members take the width of a group before them, and not the best for their number.

    That saves compiling, and on a CPU it wastes a few places at most.
    """
    return not on_accelerator() and width <= _MOST_CPU_WIDTH


def group_sizes(
    members: int, param_bytes: int, working_bytes: Callable[[], int], shards: int
) -> list[int]:
    """Divide members among groups, the largest first. `shards` processes will share those out.

    On a CPU, many narrow groups keep the cores busy. The number of cores is ignored, so it cannot
    change any bits. On accelerators, each gets equally many groups, as wide as its memory allows.
    """
    if not on_accelerator():
        wanted = min(members // 2, max(2, members // 16), _MOST_CPU_WIDTH)
        return in_groups_of(_within(8 * _MEBIBYTE // param_bytes, wanted), members)
    memory = device_memory()
    devices = jax.local_device_count() * shards
    widest = _within(min(memory // 64 // param_bytes, memory // 2 // working_bytes()), MOST_WIDTH)
    count = min(members, devices * math.ceil(members / (devices * widest)))
    return [math.ceil((members - group) / count) for group in range(count)]


def in_groups_of(size: int, members: int) -> list[int]:
    return [min(size, members - start) for start in range(0, members, size)]


def _within(count: int, most: int) -> int:
    return max(1, min(count, most))
