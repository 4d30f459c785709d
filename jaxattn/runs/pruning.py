"""Deleting stored steps that are shown to come back. Logs, metrics and checksums stay whole."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.filesize import decimal

from jaxattn.errors import DiskFullError, InputError
from jaxattn.runs.run_history import RunHistory
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.store import Block, GroupFolder, Manifest, Table, describe_environment, writing
from jaxattn.training.recomputing import comes_back, measured_state, recompute, store_steps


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


class Chain(NamedTuple):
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


def keep(history: RunHistory, steps: Mapping[int, Sequence[int]]) -> None:
    """Keep each group's `steps` for good. Those that are not stored are recomputed."""

    def keep_group(number: int, device: Any) -> None:
        members = history.records.manifest.groups[number].members
        store_steps(history.group(members[0], device), device, steps[number])

    with writing(history.records.folder.path):
        in_parallel(keep_group, list(steps))


def prune(history: RunHistory, every: int, dry_run: bool, progress: bool) -> Pruned:
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise InputError(f"every must be a whole number from 1 up, not {every!r}.")
    folder = history.records.folder
    reporter = Reporter(progress)
    here = describe_environment(worker_devices()[0].device_kind)
    setup = ", ".join(f"{name} {value}" for name, value in here.items())
    reporter.say(
        "A step is deleted only after it has been recomputed bit for bit. From then on its bits "
        f"depend on any code of your own that the run names, and on this setup: {setup}."
    )
    if dry_run:
        hoped = _thinnings(history, _chains(history), every)
        return _survey(history, hoped, hoped, history.records.manifest)
    with writing(folder.path):
        chains = _chains(history)
        hoped = _thinnings(history, chains, every)
        proven = _prove(history, _worth_proving(chains, hoped), reporter)
        thinnings = _thinnings(history, proven, every)
        due = [one for one in thinnings if _changes(one)]
        manifest = folder.read_manifest()
        if due and here not in manifest.environments:
            manifest = manifest.model_copy(update={"environments": [*manifest.environments, here]})
        pruned = _survey(history, thinnings, hoped, manifest)
        for thinning in thinnings:
            thinning.block.remove_leftovers()
        if due:
            # First if there is room, so that the format is new before any block is.
            with suppress(DiskFullError):
                folder.write_manifest(manifest)
            _thin(history, due)
            folder.write_manifest(manifest)
    return pruned


def _groups(history: RunHistory) -> Iterator[tuple[int, GroupFolder]]:
    for index in range(len(history.records.manifest.groups)):
        yield index, history.records.folder.group(index)


def _chains(history: RunHistory) -> list[Chain]:
    """The blocks after a missing one are in none, until one of them has a state."""
    chains = []
    for index, folder in _groups(history):
        rows: list[list[Block]] = []
        for block in folder.blocks():
            if rows and rows[-1][-1].last + 1 == block.first:
                rows[-1].append(block)
            if block.has_state():
                rows.append([block])
        chains += [Chain(index, start, tuple(blocks)) for start, *blocks in rows if blocks]
    return chains


def _thinnings(history: RunHistory, proven: Collection[Chain], every: int) -> list[Thinning]:
    """What each block keeps, if these chains and no others come back.

    That is the multiples of `every`, a state after each of them, and what `store` was asked for. A
    state that starts no proven chain stays too: the run ends there, or another setup took over.
    """
    recomputable = {block for chain in proven for block in chain.blocks}
    followed = {chain.start for chain in proven}
    followed.update(block for chain in proven for block in chain.blocks[:-1])
    thinnings = []
    for index, folder in _groups(history):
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


def _worth_proving(chains: Sequence[Chain], hoped: Sequence[Thinning]) -> list[Chain]:
    """Those that would lose steps, or that start from a block which would."""
    changed = {one.block for one in hoped if _changes(one)}
    return [one for one in chains if changed.intersection([one.start, *one.blocks])]


def _prove(history: RunHistory, chains: Sequence[Chain], reporter: Reporter) -> list[Chain]:
    groups = history.records.manifest.groups

    def size(chain: Chain) -> int:
        return len(groups[chain.group].members) * (chain.blocks[-1].last - chain.start.last)

    def prove(chain: Chain, device: Any) -> bool:
        group = history.group(groups[chain.group].members[0], device)
        is_proven = comes_back(group, device, chain.start, chain.blocks)
        advance(size(chain))
        return is_proven

    with reporter.bar("Recomputing", sum(map(size, chains))) as advance:
        verdicts = in_parallel(prove, chains)
    return [chain for chain, is_proven in zip(chains, verdicts, strict=True) if is_proven]


def _thin(history: RunHistory, due: Sequence[Thinning]) -> None:
    """In the order that makes room on a full disk, at the least risk to what is to stay."""

    def order(one: Thinning) -> tuple[bool, bool, int]:
        return not one.is_spare, bool(one.steps), -one.block.bytes_freed_by(one.steps)

    waiting = []
    for thinning in sorted(due, key=order):
        try:
            _thin_one(history, thinning)
        except DiskFullError:
            if thinning.steps and not thinning.block.stored_steps():
                raise  # Deleting made no room, so the next block would only lose its steps too.
            waiting.append(thinning)
    for thinning in waiting:
        _thin_one(history, thinning)


def _thin_one(history: RunHistory, thinning: Thinning) -> None:
    block = thinning.block
    if set(thinning.steps) <= set(block.stored_steps()):
        block.thin(thinning.steps, may_drop_first=thinning.is_spare)
        return
    # On a full disk, an earlier attempt dropped the checkpoint and did not get to write a new one.
    group = history.group(history.records.manifest.groups[thinning.group].members[0])
    device = worker_devices()[0]
    everyone = range(len(group.members))
    parts = recompute(group, device, dict.fromkeys(thinning.steps, everyone), exact=True)
    params = Table.join([part.params for part in parts])
    opt_state = {}
    if block.last in thinning.steps:
        state, _ = measured_state(group, device, block.last, everyone, exact=True)
        opt_state = state.opt_state
    block.replace_checkpoint(params, opt_state)


def _survey(
    history: RunHistory,
    thinnings: Sequence[Thinning],
    hoped: Sequence[Thinning],
    manifest: Manifest,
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
        state = last_state.get(group, manifest.first_step(group))
        missing = set(range(block.first, block.last + 1)) - set(steps)
        most_steps = max(most_steps, max(missing, default=state) - state)
        if block.last in steps:
            last_state[group] = block.last
    for index, folder in _groups(history):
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
