"""Deleting stored steps that are shown to come back. Logs, metrics and checksums stay whole."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.filesize import decimal

from jaxattn.errors import DiskFullError, InputError
from jaxattn.runs.run_history import Replayer
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.store import Block, GroupFolder, Manifest, Table, describe_environment, writing
from jaxattn.training.recomputing import comes_back, measured_state, recompute


@dataclass(frozen=True)
class Pruned:
    """What `Run.prune` did, or would do if every step comes back.

    Attributes:
        kept: How many steps stay stored, counted over all members.
        dropped: How many it deleted.
        unproven: How many of those that stay would have gone, had they come back bit for bit.
        freed_bytes: About how much disk that frees.
        most_steps: The most steps of training that getting back one step takes.
        environments: The setups that have trained or pruned the run.
    """

    kept: int
    dropped: int
    unproven: int
    freed_bytes: int
    most_steps: int
    environments: list[dict[str, str]]

    def describe(self) -> str:
        """Return a few sentences on what is left."""
        lines = [
            f"Stored steps of all members: {self.kept:,} kept, {self.dropped:,} dropped. "
            f"Disk freed: {decimal(self.freed_bytes)}. Every metric is kept."
        ]
        if self.unproven:
            lines.append(
                "Steps that are kept because they do not come back bit for bit here: "
                f"{self.unproven:,}. Prune them with the setup and the code that trained them."
            )
        if self.most_steps:
            lines.append(
                "A step that is not stored is recomputed when it is asked for, in up to "
                f"{self.most_steps:,} steps of training."
            )
        return "\n".join(lines)


class Segment(NamedTuple):
    """The `blocks` of a group that are recomputed from the state that the block `start` stores."""

    group: int
    start: Block
    blocks: tuple[Block, ...]


class Thinning(NamedTuple):
    """The `steps` that a block is to keep. It `is_spare` if the run can do without all of them."""

    group: int
    block: Block
    steps: list[int]
    is_spare: bool


def prune(replayer: Replayer, every: int, dry_run: bool, progress: bool) -> Pruned:
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise InputError(f"every must be a whole number from 1 up, not {every!r}.")
    folder = replayer.records.folder
    reporter = Reporter(progress)
    here = describe_environment(worker_devices()[0].device_kind)
    setup = ", ".join(f"{name} {value}" for name, value in here.items())
    reporter.say(
        "A step is deleted only after it has been recomputed bit for bit. From then on its bits "
        f"depend on any code of your own that the run names, and on this setup: {setup}."
    )
    if dry_run:
        hoped = _thinnings(replayer, _segments(replayer), every)
        return _survey(replayer, hoped, hoped, replayer.records.manifest)
    with writing(folder.path):
        segments = _segments(replayer)
        hoped = _thinnings(replayer, segments, every)
        proven = _prove(replayer, _worth_proving(segments, hoped), reporter)
        thinnings = _thinnings(replayer, proven, every)
        due = [one for one in thinnings if _changes(one)]
        manifest = folder.read_manifest()
        if due and here not in manifest.environments:
            manifest = manifest.model_copy(update={"environments": [*manifest.environments, here]})
        pruned = _survey(replayer, thinnings, hoped, manifest)
        for thinning in thinnings:
            thinning.block.remove_leftovers()
        if due:
            # First if there is room, since 0.1.0 would misread a pruned run in its own format.
            with suppress(DiskFullError):
                folder.write_manifest(manifest)
            _thin(replayer, due)
            folder.write_manifest(manifest)
    return pruned


def _groups(replayer: Replayer) -> Iterator[tuple[int, GroupFolder]]:
    for index in range(len(replayer.records.manifest.groups)):
        yield index, replayer.records.folder.group(index)


def _segments(replayer: Replayer) -> list[Segment]:
    """The blocks after a missing one are in none, until one of them has a state."""
    segments = []
    for index, folder in _groups(replayer):
        chains: list[list[Block]] = []
        for block in folder.blocks():
            if chains and chains[-1][-1].last + 1 == block.first:
                chains[-1].append(block)
            if block.has_state():
                chains.append([block])
        segments += [Segment(index, start, tuple(blocks)) for start, *blocks in chains if blocks]
    return segments


def _thinnings(replayer: Replayer, proven: Collection[Segment], every: int) -> list[Thinning]:
    """What each block keeps, if these segments and no others come back.

    That is the multiples of `every`, a state after each of them, and what `store` was asked for. A
    state that starts no proven segment stays too: the run ends there, or another setup took over.
    """
    recomputable = {block for segment in proven for block in segment.blocks}
    followed = {segment.start for segment in proven}
    followed.update(block for segment in proven for block in segment.blocks[:-1])
    thinnings = []
    for index, folder in _groups(replayer):
        pinned = folder.pinned_steps()
        blocks = folder.blocks()
        for block in blocks:
            listed = block.listed_steps()
            if block not in recomputable:
                thinnings.append(Thinning(index, block, listed, is_spare=False))
                continue
            needed = pinned.intersection(listed)
            if block not in followed and block != blocks[-1]:
                needed.add(block.last)
            steps = {step for step in listed if step % every == 0} | needed
            if block == blocks[-1] or block.last // every > (block.first - 1) // every:
                steps.add(block.last)
            thinnings.append(
                Thinning(index, block, sorted(steps.intersection(listed)), is_spare=not needed)
            )
    return thinnings


def _changes(thinning: Thinning) -> bool:
    block = thinning.block
    is_unfinished = thinning.is_spare and block.stored_steps() != block.listed_steps()
    return is_unfinished or thinning.steps != block.listed_steps()


def _worth_proving(segments: Sequence[Segment], hoped: Sequence[Thinning]) -> list[Segment]:
    """Those that would lose steps, or that start from a block which would."""
    changed = {one.block for one in hoped if _changes(one)}
    return [one for one in segments if changed.intersection([one.start, *one.blocks])]


def _prove(replayer: Replayer, segments: Sequence[Segment], reporter: Reporter) -> list[Segment]:
    groups = replayer.records.manifest.groups

    def size(segment: Segment) -> int:
        return len(groups[segment.group].members) * (segment.blocks[-1].last - segment.start.last)

    def prove(segment: Segment, device: Any) -> bool:
        group = replayer.audited(groups[segment.group].members[0], device)
        is_proven = comes_back(group, device, segment.start, segment.blocks)
        advance(size(segment))
        return is_proven

    with reporter.bar("Recomputing", sum(map(size, segments))) as advance:
        verdicts = in_parallel(prove, segments)
    return [segment for segment, is_proven in zip(segments, verdicts, strict=True) if is_proven]


def _thin(replayer: Replayer, due: Sequence[Thinning]) -> None:
    """In the order that makes room on a full disk, at the least risk to what is to stay."""

    def order(one: Thinning) -> tuple[bool, bool, int]:
        return not one.is_spare, bool(one.steps), -one.block.bytes_freed_by(one.steps)

    waiting = []
    for thinning in sorted(due, key=order):
        try:
            _thin_one(replayer, thinning)
        except DiskFullError:
            if thinning.steps and not thinning.block.stored_steps():
                raise  # Deleting made no room, so the next block would only lose its steps too.
            waiting.append(thinning)
    for thinning in waiting:
        _thin_one(replayer, thinning)


def _thin_one(replayer: Replayer, thinning: Thinning) -> None:
    block = thinning.block
    if set(thinning.steps) <= set(block.stored_steps()):
        block.thin(thinning.steps, may_drop_first=thinning.is_spare)
        return
    # On a full disk, an earlier attempt dropped the checkpoint and did not get to write a new one.
    group = replayer.audited(replayer.records.manifest.groups[thinning.group].members[0])
    device = worker_devices()[0]
    everyone = range(len(group.members))
    parts = recompute(group, device, thinning.steps, everyone, exact=True)
    params = Table.join([part.params for part in parts])
    opt_state = {}
    if block.last in thinning.steps:
        state, _ = measured_state(group, device, block.last, everyone, exact=True)
        opt_state = state.opt_state
    block.replace_checkpoint(params, opt_state)


def _survey(
    replayer: Replayer, thinnings: Sequence[Thinning], hoped: Sequence[Thinning], manifest: Manifest
) -> Pruned:
    kept = 0
    dropped = 0
    unproven = 0
    most_steps = 0
    last_state: dict[int, int] = {}
    for (group, block, steps, _), best in zip(thinnings, hoped, strict=True):
        members = len(manifest.groups[group].members)
        kept += members * len(steps)
        dropped += members * (len(block.listed_steps()) - len(steps))
        unproven += members * (len(steps) - len(best.steps))
        state = last_state.get(group, manifest.first_step)
        missing = set(range(block.first, block.last + 1)) - set(steps)
        most_steps = max(most_steps, max(missing, default=state) - state)
        if block.last in steps:
            last_state[group] = block.last
    for index, folder in _groups(replayer):
        added = sum(len(block.stored_steps()) for block in folder.blocks(kept=True))
        kept += len(manifest.groups[index].members) * added
    return Pruned(
        kept=kept,
        dropped=dropped,
        unproven=unproven,
        freed_bytes=sum(one.block.bytes_freed_by(one.steps) for one in thinnings),
        most_steps=most_steps,
        environments=manifest.environments,
    )
