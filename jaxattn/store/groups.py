"""A group's folder: which of its blocks holds a step, or leads to it."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from jaxattn.errors import StorageError
from jaxattn.runtime.files import atomically, reading, remove
from jaxattn.store.blocks import Block, Contents, write_block
from jaxattn.store.checksum import checksum
from jaxattn.store.tables import Table

_NAME = re.compile(r"(\d+)-(\d+)(-kept-\w+)?")


@dataclass(frozen=True)
class GroupFolder:
    """The folder is listed on every call, so a reader sees a run grow."""

    path: Path

    def blocks(self, kept: bool = False) -> list[Block]:
        """The blocks that training wrote, or those that were `kept` later, in order."""
        entries = self.path.iterdir() if self.path.is_dir() else ()
        matches = ((entry, _NAME.fullmatch(entry.name)) for entry in entries)
        blocks = [
            Block(entry, int(match[1]), int(match[2]))
            for entry, match in matches
            if match and bool(match[3]) == kept
        ]
        return sorted(blocks, key=lambda block: block.first)

    def block_at(self, step: int) -> Block:
        ((block, _),) = self.blocks_at([step])
        return block

    def blocks_at(self, steps: Sequence[int]) -> Iterator[tuple[Block, list[int]]]:
        """Sorted steps, split up by the block that covers them."""
        blocks = self.blocks()
        done = 0
        while done < len(steps):
            at = bisect_left(blocks, steps[done], key=attrgetter("last"))
            if at == len(blocks) or blocks[at].first > steps[done]:
                raise self._missing(steps[done])
            end = bisect_right(steps, blocks[at].last, done)
            yield blocks[at], list(steps[done:end])
            done = end

    def sources(self, steps: Sequence[int]) -> tuple[list[tuple[Block, list[int]]], list[int]]:
        """Split sorted steps into those that are stored, by their block, and the others."""
        kept = self.blocks(kept=True)
        stored: list[tuple[Block, list[int]]] = []
        missing: list[int] = []
        for block, inside in self.blocks_at(steps):
            left = set(inside)
            near = [one for one in kept if one.first <= inside[-1] and inside[0] <= one.last]
            for holder in [block, *near]:
                held = sorted(left.intersection(holder.stored_steps()))
                # Kept steps outlive a deleted block, and its successor may have other weights.
                if held and (holder is block or _same_checksums(holder, block, held)):
                    stored.append((holder, held))
                    left.difference_update(held)
            missing += sorted(left)
        return stored, missing

    def split_at_states(self, steps: Sequence[int]) -> list[list[int]]:
        """Split sorted steps into those that are recomputed from one and the same stored state."""
        if not steps:
            return []
        between = [block for block in self.blocks() if steps[0] <= block.last < steps[-1]]
        states = [block.last for block in between if block.has_state()]
        return [list(part) for _, part in groupby(steps, partial(bisect_left, states))]

    def pinned_steps(self) -> set[int]:
        """The steps that `store` was asked for, which pruning leaves."""
        path = self.path / "pinned.json"
        if not path.is_file():
            return set()
        with reading(path, "Delete it, and store those steps again."):
            return set(map(int, json.loads(path.read_bytes())))

    def pin(self, steps: Sequence[int]) -> None:
        pinned = self.pinned_steps()
        if not pinned.issuperset(steps):
            with atomically(self.path / "pinned.json") as scratch:
                scratch.write_text(json.dumps(sorted(pinned.union(steps))))

    def blocks_from_state(self, first: int, last: int) -> list[Block]:
        """The last block before step `first` that has a state, and those from there to `last`."""
        found: list[Block] = []
        for block in reversed(self.blocks()):
            if block.first > last:
                continue
            if block.last < last:
                break
            found = [block, *found]
            last = block.first - 1
            if block.last < first and block.has_state():
                return found
        raise self._missing(last)

    def gaps(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The inclusive ranges of steps between `first` and `last` that no block covers."""
        for block in self.blocks():
            if block.first > first:
                yield first, block.first - 1
            first = block.last + 1
        if first <= last:
            yield first, last

    def table(self, name: str, first: int, without: Sequence[str] = ()) -> Table:
        """One table over all blocks. A hole is an error, since it could hide a phase."""
        tables = []
        for block in self.blocks():
            if block.first != first:
                raise self._missing(first)
            tables.append(block.table(name, without))
            first = block.last + 1
        with reading(
            self.path, "Delete the later of the blocks that differ, and train them again."
        ):
            return Table.join(tables)

    def write(self, contents: Contents, kept: bool = False) -> None:
        steps = contents.log.steps
        name = f"{steps[0]:07d}-{steps[-1]:07d}"
        if kept:
            name += f"-kept-{checksum({'steps': contents.params.steps.astype(np.int32)}):08x}"
            remove(self.path / name)  # Left by a block that has since been trained anew.
        write_block(self.path / name, contents)

    def _missing(self, step: int) -> StorageError:
        return StorageError(
            f"{self.path} has no block for step {step}. Run the command that made the run again "
            "to train or rebuild it."
        )


def _same_checksums(one: Block, other: Block, steps: Sequence[int]) -> bool:
    return np.array_equal(one.checksums(steps), other.checksums(steps))
