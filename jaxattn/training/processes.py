"""Under `jax.distributed`, each process trains its share of the groups into one shared folder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import jax

from jaxattn.errors import InputError
from jaxattn.store import Shard, writers
from jaxattn.training.workers import in_parallel

_PATIENCE_MS = 20 * 24 * 3600 * 1000  # JAX ends all processes if one dies, so none waits in vain.
_MEETINGS = itertools.count()  # Every process makes the same calls, so their numbers agree.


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

    wait, key = ocp.multihost.get_barrier_sync_fn(), f"jaxattn-{next(_MEETINGS)}"
    # On another thread, so that this one still hears signals.
    in_parallel(lambda *_: wait(key=key, timeout_ms=_PATIENCE_MS), [None], [None])
