"""The devices that train: what they are, and how several share one batch."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxattn.errors import JaxattnError
from jaxattn.runtime.machine import slurm_gpu_variables

BATCH_AXIS = "batch"

_IN_USE: dict[Any, threading.Lock] = defaultdict(threading.Lock)  # Devices belong to the process.


def describe_devices(used: Sequence[Any]) -> str:
    """As in `2 CPU cores`, or `4 of 8 NVIDIA H100`. A CPU is listed once for each core."""
    count = len(used)
    kind = used[0].device_kind
    if used[0].platform == "cpu":
        text = f"{count} CPU cores" if count > 1 else "1 CPU core"
    else:
        text = f"{count} of {jax.local_device_count()} {kind}"
    processes = jax.process_count()
    if processes > 1:
        text += f", in process {jax.process_index()} of {processes}"
    return text


def require_allotted_gpu(was_asked: bool = False) -> None:
    """JAX falls back to the CPU without a word, which would waste the whole of a GPU job."""
    variables = slurm_gpu_variables()
    if (was_asked or variables) and jax.default_backend() == "cpu":
        chosen = jax.config.values["jax_platforms"]
        hint = (
            f"JAX_PLATFORMS is {chosen}, perhaps from the shell that submitted it. Unset it."
            if chosen
            else 'Install JAX for it, as in pip install "jax[cuda13]", and check nvidia-smi there.'
        )
        way_out = f" To train on the CPU anyway, unset {' and '.join(variables)}."
        raise JaxattnError(
            f"This job asked Slurm for a GPU, and JAX finds none. {hint}"
            + ("" if was_asked else way_out)
        )


def span_of(batch_shards: int) -> int:
    """How many devices share a batch: the most that can each take an equal number of its shards."""
    counts = range(1, jax.local_device_count() + 1)
    return max(math.gcd(batch_shards, count) for count in counts)


@cache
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
