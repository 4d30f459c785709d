"""A group's blocks: consecutive steps, stacked and saved together."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxattn.errors import StorageError
from jaxattn.settings.keys import nest
from jaxattn.store.checkpoints import read_slices, write_checkpoint
from jaxattn.store.checksum import checksum
from jaxattn.store.files import atomically, open_arrays, reading, remove, write_arrays
from jaxattn.store.tables import Table

Arrays = dict[str, np.ndarray]

_NAME = re.compile(r"(\d+)-(\d+)(-kept-\w+)?")
_MEND = (
    "Other blocks are still readable. To rebuild this one, delete its folder and run the command "
    "that made the run again."
)


class State(NamedTuple):
    """All that training needs to go on. Arrays are named by dotted path; members come first."""

    params: Arrays
    opt_state: Arrays


class Contents(NamedTuple):
    params: Table  # Of the stored steps.
    log: Table  # Of every step, with the checksum of its parameters.
    evaluations: Table
    opt_state: Arrays  # After the last step.


@dataclass(frozen=True)
class Block:
    path: Path
    first: int
    last: int

    def table(self, name: str, without: Sequence[str] = ()) -> Table:
        """The `log` or the `evaluations`."""
        with reading(self.path, _MEND), open_arrays(self.path / "record.npz") as (index, arrays):
            return Table.unpack(name, index[name], arrays, without)

    def stored_steps(self) -> list[int]:
        return self._index()["stored_steps"]

    def checksums(self, steps: Sequence[int] | np.ndarray) -> np.ndarray:
        """Of each member's parameters at these steps."""
        log = self.table("log")
        return log.values["checksum"][np.searchsorted(log.steps, steps)]

    def stamp(self) -> tuple[Path, int, int]:
        """It changes if the block is deleted and trained again."""
        with reading(self.path, _MEND):
            status = self.path.stat()
        return self.path, status.st_ino, status.st_mtime_ns

    def params(self, steps: Sequence[int], lanes: Sequence[int]) -> Table:
        """The parameters of some members at some stored steps, checked against their checksums."""
        index = self._index()
        rows = np.searchsorted(index["stored_steps"], steps).tolist()
        params = self._read("params", index["params"], (rows, list(lanes)))
        for place, value in np.ndenumerate(self.checksums(steps)[:, list(lanes)]):
            self._verify({name: array[place] for name, array in params.items()}, value)
        return Table(np.array(steps), params)

    def state(self) -> State:
        """The state after the last step."""
        index = self._index()
        lanes = range(index["members"])
        params = {name: rows[0] for name, rows in self.params([self.last], lanes).values.items()}
        opt_state = self._read("optimizer", index["optimizer"], ...)
        if opt_state:
            self._verify(opt_state, index["optimizer_checksum"])
        return State(params, opt_state)

    def _index(self) -> dict:
        with reading(self.path, _MEND), open_arrays(self.path / "record.npz") as (index, _):
            return index

    def _read(self, section: str, names: list[str], selection: object) -> Arrays:
        with reading(self.path, _MEND):
            read = read_slices(self.path / "state", [f"{section}.{n}" for n in names], selection)
        return dict(zip(names, read.values(), strict=True))

    def _verify(self, arrays: Arrays, expected: int) -> None:
        if checksum(arrays) != expected:
            raise StorageError(f"{self.path} is damaged (its checksum does not match). {_MEND}")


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
        for block in self.blocks():
            if block.first <= step <= block.last:
                return block
        raise self._missing(step)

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
        params, log, evaluations, opt_state = contents
        name = f"{log.steps[0]:07d}-{log.steps[-1]:07d}"
        if kept:
            name += f"-kept-{checksum({'steps': params.steps.astype(np.int32)}):08x}"
            remove(self.path / name)  # Left by a block that has since been trained anew.
        log_index, log_arrays = log.pack("log")
        evaluations_index, evaluations_arrays = evaluations.pack("evaluations")
        index = {
            "members": log.values["checksum"].shape[1],
            "stored_steps": params.steps.tolist(),
            "params": list(params.values),
            "optimizer": list(opt_state),
            "optimizer_checksum": int(checksum(opt_state)) if opt_state else None,
            "log": log_index,
            "evaluations": evaluations_index,
        }
        with atomically(self.path / name) as scratch:
            scratch.mkdir()
            tree = {"params": nest(params.values), "optimizer": nest(opt_state)}
            write_checkpoint(scratch / "state", tree)
            write_arrays(scratch / "record.npz", index, log_arrays | evaluations_arrays)

    def _missing(self, step: int) -> StorageError:
        return StorageError(
            f"{self.path} has no block for step {step}. Run the command that made the run again "
            "to train or rebuild it."
        )
