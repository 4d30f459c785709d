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
    """Describe devices, as in `2 CPU cores` or `4 of 8 NVIDIA H100`.

    `used` lists a CPU once for each core.
    """
    count = len(used)
    if used[0].platform != "cpu":
        text = f"{count} of {jax.local_device_count()} {used[0].device_kind}"
    elif count > 1:
        text = f"{count} CPU cores"
    else:
        text = "1 CPU core"
    processes = jax.process_count()
    if processes > 1:
        text += f", in process {jax.process_index()} of {processes}"
    return text


def require_allotted_gpu(was_asked: bool = False) -> None:
    """Raise an error if a Slurm job has a GPU, or `was_asked` to have one, and JAX finds none.

    JAX falls back to the CPU without a word, which would waste the whole job.
    """
    variables = slurm_gpu_variables()
    needs_gpu = was_asked or variables
    if not needs_gpu or jax.default_backend() != "cpu":
        return
    platforms = jax.config.values["jax_platforms"]
    if platforms:
        hint = f"JAX_PLATFORMS is {platforms}, perhaps from the shell that submitted it. Unset it."
    else:
        hint = 'Install JAX for it, as in pip install "jax[cuda13]", and check nvidia-smi there.'
    if not was_asked:
        hint += f" To train on the CPU anyway, unset {' and '.join(variables)}."
    raise JaxattnError(f"This job asked Slurm for a GPU, and JAX finds none. {hint}")


def span_of(batch_shards: int) -> int:
    """Return how many devices share a batch: the most that can take equally many of its shards."""
    counts = range(1, jax.local_device_count() + 1)
    return max(math.gcd(batch_shards, count) for count in counts)


@cache
def sharding_at(device: Any, span: int) -> NamedSharding:
    """Replicate over a team of `span` devices. Neighbouring workers get different teams."""
    devices = jax.local_devices()
    teams = len(devices) // span
    team = devices.index(device) % teams
    mesh = Mesh(devices[team * span : (team + 1) * span], axis_names=(BATCH_AXIS,))
    return NamedSharding(mesh, PartitionSpec())


@contextmanager
def reserved(sharding: NamedSharding) -> Iterator[None]:
    """Lock the devices, since two programs that each wait for all of them could deadlock."""
    with ExitStack() as stack:
        for device in sharding.mesh.devices.flat:
            stack.enter_context(_IN_USE[device])
        yield
