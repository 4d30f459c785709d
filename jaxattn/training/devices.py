"""Several devices that share one batch, and the sharding of their arrays."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"

_IN_USE: dict[Any, threading.Lock] = defaultdict(threading.Lock)  # Devices belong to the process.


def span_of(batch_shards: int) -> int:
    """How many devices share a batch: the most that can each take an equal number of its shards."""
    counts = range(1, jax.local_device_count() + 1)
    return max(math.gcd(batch_shards, count) for count in counts)


def sharding_at(device: Any, span: int) -> NamedSharding:
    """A copy on each device of a team of `span`. Neighbouring workers get different teams."""
    devices = jax.local_devices()
    start = devices.index(device) % (len(devices) // span) * span
    return NamedSharding(Mesh(devices[start : start + span], (BATCH_AXIS,)), PartitionSpec())


@contextmanager
def reserved(sharding: NamedSharding) -> Iterator[None]:
    """Two programs that each wait for all of the same devices could wait for one another."""
    with ExitStack() as stack:
        for device in sharding.mesh.devices.flat:
            stack.enter_context(_IN_USE[device])
        yield
