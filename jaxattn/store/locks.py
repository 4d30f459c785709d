"""Who may write to a run. The system frees a lock when its process dies, however it dies."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from jaxattn.errors import StorageError
from jaxattn.runtime.files import PARTIAL, remove
from jaxattn.store.shards import WHOLE, Shard

_GATE_SECONDS = 300
_WRITER = re.compile(r"(\d+)-of-(\d+)\.lock")


@contextmanager
def writing(
    run: Path, shard: Shard = WHOLE, on_entry: Callable[[bool], None] = lambda _: None
) -> Iterator[None]:
    """Be the only writer of a shard's groups.

    Writers enter one at a time. `on_entry` runs in that turn, and is told if no other is at work.
    """
    locks = run / ".locks"
    with ExitStack() as held:
        try:
            locks.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(locks / "gate.lock", timeout=_GATE_SECONDS):
                others = list(_writers(locks))
                if not all(map(shard.is_apart_from, others)):
                    raise busy(run)
                own = filelock.FileLock(locks / f"{shard.number}-of-{shard.of}.lock", timeout=0)
                held.enter_context(own)
                _remove_leftovers(run, shard, is_alone=not others)
                on_entry(not others)
        except filelock.Timeout:
            raise busy(run) from None
        except OSError as error:
            raise StorageError(f"Cannot write to {run}: {error.strerror}.") from error
        yield


def writers(run: Path) -> list[Shard]:
    """The shards that are being written now. A folder that cannot be locked has none."""
    locks = run / ".locks"
    with suppress(OSError):
        if locks.is_dir():  # In the gate, or a new writer might take this look for another writer.
            with filelock.FileLock(locks / "gate.lock", timeout=_GATE_SECONDS):
                return list(_writers(locks))
    return []


def busy(run: Path) -> StorageError:
    return StorageError(
        f"Another process is writing to {run}. Wait for it, or choose another folder. Only the "
        "shards of one and the same command can write side by side."
    )


def _writers(locks: Path) -> Iterator[Shard]:
    for path in locks.iterdir():
        match = _WRITER.fullmatch(path.name)
        if match:
            try:
                with filelock.FileLock(path, timeout=0):
                    continue
            except filelock.Timeout:
                yield Shard(int(match[1]), int(match[2]))


def _remove_leftovers(run: Path, shard: Shard, is_alone: bool) -> None:
    groups = [group for group in run.glob("groups/*") if group.name.isdecimal()]
    own = [group for group in groups if shard.owns(int(group.name))]
    for folder in [run, *run.glob("*/"), *groups] if is_alone else own:
        for leftover in folder.glob(f"{PARTIAL}*"):
            remove(leftover)
