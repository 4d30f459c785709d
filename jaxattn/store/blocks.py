"""A block: a group's consecutive steps, stacked and saved together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxattn.errors import DiskFullError, StorageError
from jaxattn.runtime.files import (
    PARTIAL,
    atomically,
    flush,
    open_arrays,
    reading,
    remove,
    write_arrays,
)
from jaxattn.settings.keys import nest
from jaxattn.store.checkpoints import read_slices, write_checkpoint
from jaxattn.store.checksum import checksum
from jaxattn.store.environment import environment_digest
from jaxattn.store.tables import Table

Arrays = dict[str, np.ndarray]

_HINT = (
    "Other blocks are still readable. To rebuild this one, delete its folder and run the command "
    "that made the run again."
)
_DROPPED = ".dropped"
_SPARE_BYTES = 2**16  # For Orbax's own small files, and the disk's rounding of each.


class State(NamedTuple):
    """All that training needs to go on. Arrays are named by dotted path; members come first."""

    params: Arrays
    opt_state: Arrays


class Contents(NamedTuple):
    params: Table  # Of the stored steps.
    log: Table  # Of every step, with the checksum of its parameters.
    evaluations: Table
    opt_state: Arrays  # After the last step.
    sets: Table = Table.join([])  # The results on further sets, side by side.


@dataclass(frozen=True)
class Block:
    path: Path
    first: int
    last: int

    def table(self, name: str, without: Sequence[str] = ()) -> Table:
        """The `log`, the `evaluations`, or the results on further `sets` if it has any."""
        with reading(self.path, _HINT), open_arrays(self.path / "record.npz") as (index, arrays):
            if name == "sets" and name not in index:
                return Table.join([])
            return Table.unpack(name, index[name], arrays, without)

    def stored_steps(self) -> list[int]:
        return self._index()["stored_steps"]

    def listed_steps(self) -> list[int]:
        """The stored steps, or those that were stored before an unfinished `thin` dropped them."""
        return self._listed_index()["stored_steps"]

    def was_trained_here(self) -> bool:
        """Whether this very setup is known to have trained it."""
        return self._index().get("environment") == environment_digest()

    def has_state(self) -> bool:
        """Whether training can go on from its last step. Pruning may have dropped that state."""
        return self.stored_steps()[-1:] == [self.last]

    def checksums(self, steps: Sequence[int] | np.ndarray) -> np.ndarray:
        """Of each member's parameters at these steps."""
        log = self.table("log")
        return log.values["checksum"][np.searchsorted(log.steps, steps)]

    def stamp(self) -> tuple[Path, int, int]:
        """It changes if the block is deleted and trained again."""
        with reading(self.path, _HINT):
            status = self.path.stat()
        return self.path, status.st_ino, status.st_mtime_ns

    def params(self, steps: Sequence[int], indices: ArrayLike) -> Table:
        """The parameters of some members at some stored steps, checked against their checksums.

        The members' `indices` are the same for all steps, or have a row for each.
        """
        index = self._index()
        if not set(steps) <= set(index["stored_steps"]):
            raise self._just_pruned()
        rows = np.searchsorted(index["stored_steps"], steps)[:, None]
        columns = np.atleast_2d(indices)
        params = self._read(index, "params", (rows, columns))
        checksums = np.take_along_axis(self.checksums(steps), columns, axis=1)
        for place, value in np.ndenumerate(checksums):
            self._verify({name: array[place] for name, array in params.items()}, value)
        return Table(np.array(steps), params)

    def state(self) -> State:
        """The state after the last step."""
        index = self._index()
        indices = range(index["members"])
        params = {name: rows[0] for name, rows in self.params([self.last], indices).values.items()}
        opt_state = self._read(index, "optimizer", ...)
        if opt_state:
            self._verify(opt_state, index["optimizer_checksum"])
        return State(params, opt_state)

    def stores_opt_state(self, opt_state: Arrays) -> bool:
        """Whether what it stores of the optimiser's state is in this one, bit for bit."""
        index = self._index()
        arrays = {name: opt_state[name] for name in index["optimizer"] if name in opt_state}
        if len(arrays) < len(index["optimizer"]):
            return False
        return not arrays or checksum(arrays) == index["optimizer_checksum"]

    def bytes_freed_by(self, steps: Sequence[int]) -> int:
        """About how much smaller `thin` would make it."""
        index = self._index()
        dropped = len(index["stored_steps"]) - len(steps)
        if dropped <= 0:
            return 0
        if not steps:
            files = (self.path / _checkpoint_name(index)).rglob("*")
            return sum(file.stat().st_size for file in files if file.is_file())
        row = self.params(steps[:1], range(index["members"]))
        return dropped * sum(array.nbytes for array in row.values.values())

    def thin(self, steps: Sequence[int], may_drop_first: bool) -> None:
        """Keep the weights of these steps only. The optimiser's state goes with the last step.

        On a full disk, the old checkpoint must go before the new one is written. Only a block
        whose steps can all be recomputed `may_drop_first`.
        """
        params = Table.join([])
        if steps:
            params = self.params(steps, range(self._index()["members"]))
        opt_state = self.state().opt_state if self.last in steps else {}
        try:
            self.replace_checkpoint(params, opt_state)
        except DiskFullError:
            needed = (self.path / "record.npz").stat().st_size + _SPARE_BYTES
            if not may_drop_first or (steps and self.bytes_freed_by(steps) < needed):
                raise
            self._drop_checkpoint()
            self.replace_checkpoint(params, opt_state)

    def replace_checkpoint(self, params: Table, opt_state: Arrays) -> None:
        """The new checkpoint is written beside the old one, and counts once the record names it."""
        self.remove_leftovers()
        with reading(self.path, _HINT), open_arrays(self.path / "record.npz") as (index, arrays):
            record = {name: arrays[name] for name in arrays if name != "index"}
        index["stored_steps"] = params.steps.tolist()
        index["optimizer"] = list(opt_state)
        index["thinned"] = index.get("thinned", 0) + 1
        try:
            if len(params.steps):
                tree = {"params": nest(params.values), "optimizer": nest(opt_state)}
                with atomically(self.path / _checkpoint_name(index)) as scratch:
                    write_checkpoint(scratch, tree)
            with atomically(self.path / "record.npz") as scratch:
                write_arrays(scratch, index, record)
        finally:
            self.remove_leftovers()

    def remove_leftovers(self) -> None:
        """Delete the weights that the record does not name."""
        current = _checkpoint_name(self._listed_index())
        for entry in [*self.path.glob("state*"), *self.path.glob(f"{PARTIAL}*")]:
            if entry.name == current + _DROPPED:
                for part in list(entry.iterdir()):
                    remove(part)
            elif entry.name != current:
                remove(entry)

    def _drop_checkpoint(self) -> None:
        """Renaming takes no space, and the new name tells readers that this is no damage."""
        checkpoint = self.path / _checkpoint_name(self._listed_index())
        if checkpoint.exists():
            checkpoint.replace(self.path / (checkpoint.name + _DROPPED))
            flush(self.path)
        self.remove_leftovers()

    def _listed_index(self) -> dict:
        with reading(self.path, _HINT), open_arrays(self.path / "record.npz") as (index, _):
            return index

    def _index(self) -> dict:
        index = self._listed_index()
        if (self.path / (_checkpoint_name(index) + _DROPPED)).exists():
            return index | {"stored_steps": [], "optimizer": []}
        return index

    def _read(self, index: dict, section: str, selection: object) -> Arrays:
        names = index[section]
        folder = self.path / _checkpoint_name(index)
        try:
            with reading(self.path, _HINT):
                read = read_slices(folder, [f"{section}.{name}" for name in names], selection)
        except StorageError:
            if self._index() != index:
                raise self._just_pruned() from None
            raise
        return dict(zip(names, read.values(), strict=True))

    def _just_pruned(self) -> StorageError:
        return StorageError(f"{self.path} was pruned while it was being read. Try again.")

    def _verify(self, arrays: Arrays, expected: int) -> None:
        if checksum(arrays) != expected:
            raise StorageError(f"{self.path} is damaged (its checksum does not match). {_HINT}")


def _checkpoint_name(index: dict) -> str:
    return f"state-{index['thinned']:d}" if "thinned" in index else "state"


def write_block(path: Path, contents: Contents) -> None:
    params, log, evaluations, opt_state, sets = contents
    sets_index, sets_arrays = sets.pack("sets")
    log_index, log_arrays = log.pack("log")
    evaluations_index, evaluations_arrays = evaluations.pack("evaluations")
    index = {
        "members": log.values["checksum"].shape[1],
        "stored_steps": params.steps.tolist(),
        "params": list(params.values),
        "optimizer": list(opt_state),
        "optimizer_checksum": int(checksum(opt_state)) if opt_state else None,
        "environment": environment_digest(),
        "log": log_index,
        "evaluations": evaluations_index,
        "sets": sets_index,
    }
    with atomically(path) as scratch:
        scratch.mkdir()
        tree = {"params": nest(params.values), "optimizer": nest(opt_state)}
        write_checkpoint(scratch / "state", tree)
        write_arrays(scratch / "record.npz", index, log_arrays | evaluations_arrays | sets_arrays)
