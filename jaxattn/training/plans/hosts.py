"""Under `jax.distributed`, each process trains its share of the groups into one shared folder."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import jax

from jaxattn.errors import InputError
from jaxattn.runtime import cuda
from jaxattn.runtime.workers import in_parallel
from jaxattn.store import Shard, writers

_PATIENCE_MS = 20 * 24 * 3600 * 1000  # JAX ends all processes if one dies, so none waits in vain.
_MEETINGS = itertools.count()  # Every process makes the same calls, so their numbers agree.


def join_other_hosts() -> int:
    """Start `jax.distributed` in a cluster that JAX detects, and return this process's number."""
    try:
        jax.distributed.initialize(local_device_ids=own_gpus(os.environ, cuda.count_cards()))
    except ValueError as error:
        raise InputError(
            f"--distributed needs a cluster that JAX detects, such as a TPU slice, srun or mpirun "
            f"({error}). Elsewhere call jax.distributed.initialize, and then jaxattn.train."
        ) from None
    return jax.process_index()


def own_gpus(variables: Mapping[str, str], visible: int) -> list[int] | None:
    """This task's share of the GPUs that it sees, or None to leave the choice to JAX.

    Under srun or mpirun, JAX would give each task one GPU, however few tasks a host has.
    """
    if not visible or variables.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        task = int(variables["OMPI_COMM_WORLD_LOCAL_RANK"])
        tasks = int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
    elif "SLURM_GPUS_PER_TASK" in variables:  # Slurm then shows each task only its own.
        return list(range(visible))
    elif "SLURM_GTIDS" in variables:
        task = int(variables["SLURM_LOCALID"])
        tasks = len(variables["SLURM_GTIDS"].split(","))
    else:
        return None
    return list(range(task % visible, visible, tasks))


def own_share(shard: Shard) -> Shard:
    """This process's part of a shard."""
    return Shard(shard.number + shard.of * jax.process_index(), shard.of * jax.process_count())


@contextmanager
def together(run: Path, stop: Event) -> Iterator[None]:
    """Begin once all processes write to `run`, and end once all have finished."""
    if jax.process_count() == 1:
        yield
        return
    _meet()
    is_shared = len(writers(run)) >= jax.process_count()
    _meet()
    if not is_shared:
        raise InputError(
            f"The {jax.process_count()} processes do not all see one folder at {run}. Put the run "
            "on a disk that the hosts share, and that supports file locks, such as NFS."
        )
    yield
    if not stop.is_set():
        _meet()


def _meet() -> None:
    import orbax.checkpoint as ocp

    wait = ocp.multihost.get_barrier_sync_fn()
    key = f"jaxattn-{next(_MEETINGS)}"
    # On another thread, so that this one still hears signals.
    in_parallel(lambda *_: wait(key=key, timeout_ms=_PATIENCE_MS), [None], [None])
