"""Thinning a run's stored steps. Its logs, metrics and checksums stay whole."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.filesize import decimal

from jaxattn.errors import InputError
from jaxattn.store.blocks import Block, GroupFolder
from jaxattn.store.folder import RunFolder
from jaxattn.store.locks import writing
from jaxattn.store.manifest import Manifest


@dataclass(frozen=True)
class Pruned:
    """What `Run.prune` did, or would do.

    Attributes:
        kept: How many steps stay stored, counted over all members.
        dropped: How many it deleted.
        freed_bytes: About how much disk that frees.
        most_steps: The most steps of training that getting back one step takes.
        environments: The library versions and devices that trained the run. Elsewhere, a
            recomputed step may be only a close copy.
    """

    kept: int
    dropped: int
    freed_bytes: int
    most_steps: int
    environments: list[dict[str, str]]

    def describe(self) -> str:
        """Return a few sentences on what is left, and on what recomputing the rest needs."""
        setups = "; then ".join(
            ", ".join(f"{name} {value}" for name, value in one.items()) for one in self.environments
        )
        counts = f"Stored steps of all members: {self.kept:,} kept, {self.dropped:,} dropped. "
        counts += f"Disk freed: {decimal(self.freed_bytes)}. Every metric is kept."
        needs = (
            f"\nAny other step is recomputed when it is asked for, in up to {self.most_steps:,} "
            "steps of training. That needs any code of your own that the run names, unchanged. The "
            f"same bits also need the kind of processor that trained it, and: {setups}. Elsewhere, "
            "--inexact (exact=False) gives a close copy."
        )
        return counts + (needs if self.most_steps else "")


def prune(folder: RunFolder, every: int, dry_run: bool) -> Pruned:
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise InputError(f"every must be a whole number from 1 up, not {every!r}.")
    if dry_run:
        return _survey(folder, folder.read_manifest(), every)
    with writing(folder.path):
        manifest = folder.read_manifest()
        pruned = _survey(folder, manifest, every)
        if pruned.dropped:  # As the latest format, which an earlier release will not misread.
            folder.write_manifest(manifest)
        for index in range(len(manifest.groups)):
            for block, steps in _to_keep(folder.group(index), every):
                block.thin(steps)
    return pruned


def _to_keep(group: GroupFolder, every: int) -> Iterator[tuple[Block, list[int]]]:
    """The multiples of `every`, and states to train on from: at the ends, and after each one."""
    blocks = group.blocks()
    for at, block in enumerate(blocks):
        is_followed = at + 1 < len(blocks) and blocks[at + 1].first == block.last + 1
        keeps_state = not at or not is_followed or block.last // every > (block.first - 1) // every
        steps = block.stored_steps()
        yield block, [s for s in steps if s % every == 0 or (keeps_state and s == block.last)]
    for block in group.blocks(kept=True):
        yield block, [step for step in block.stored_steps() if step % every == 0]


def _survey(folder: RunFolder, manifest: Manifest, every: int) -> Pruned:
    kept = dropped = freed = most = 0
    for index, record in enumerate(manifest.groups):
        group, state = folder.group(index), manifest.first_step
        trained = set(group.blocks())
        for block, steps in _to_keep(group, every):
            lost = len(block.stored_steps()) - len(steps)
            kept += len(record.members) * len(steps)
            dropped += len(record.members) * lost
            freed += block.bytes_freed_by(steps) if lost else 0
            if block in trained:
                missing = set(range(block.first, block.last + 1)) - set(steps)
                most = max(most, max(missing, default=state) - state)
                state = block.last if block.last in steps else state
    return Pruned(kept, dropped, freed, most, manifest.environments)
