"""The contract that every logger keeps, and the thread that feeds them."""

import math
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxattn.store import RunFolder, Table
from jaxattn.training.group import Group

Scalars = Mapping[int, Mapping[str, float]]  # By step, in order, and then by name.
_MAX_SERIES = 256  # Per measurement. Larger ones, such as attention patterns, are not curves.


class Logger(ABC):
    """It is given each member's whole history, from its first step, whenever training starts."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @abstractmethod
    def begin(self, member: int) -> None: ...

    @abstractmethod
    def log(self, member: int, scalars: Scalars) -> None: ...

    @abstractmethod
    def end(self, member: int) -> None: ...


class Logbook:
    """Feeds one logger from its own thread, so that training neither waits for it nor fails."""

    def __init__(self, logger: Logger) -> None:
        self._logger, self._thread = logger, ThreadPoolExecutor(1)
        self._next_steps: dict[Group, int] = {}
        self._has_failed = False

    def follow(self, group: Group, is_last: bool = False) -> None:
        """Log those of the group's blocks that are new."""
        self._thread.submit(self._guarded, self._catch_up, group, is_last)

    def close(self, wait: bool) -> None:
        self._thread.shutdown(cancel_futures=not wait)
        for group in list(self._next_steps):
            self._guarded(self._end, group)

    def _guarded(self, work: Callable, *arguments: Any) -> None:
        try:
            if not self._has_failed:
                work(*arguments)
        except Exception as error:  # It is another library's code.
            self._has_failed = True
            warnings.warn(
                f"Logging to {type(self._logger).__name__} has stopped ({error!s:.200}). Training "
                "goes on. Repeat the command afterwards to log every step.",
                stacklevel=1,
            )

    def _catch_up(self, group: Group, is_last: bool) -> None:
        if group not in self._next_steps:
            self._next_steps[group] = group.first_step
            for member in group.members:
                self._logger.begin(member)
        for block in group.folder.blocks():
            if block.first == self._next_steps[group]:  # A block after a gap waits its turn.
                tables = block.table("log"), block.table("evaluations")
                for lane, member in enumerate(group.members):
                    self._logger.log(member, _scalars(tables, lane))
                self._next_steps[group] = block.last + 1
        if is_last:
            self._end(group)

    def _end(self, group: Group) -> None:
        del self._next_steps[group]
        for member in group.members:
            self._logger.end(member)


def _scalars(tables: Sequence[Table], lane: int) -> Scalars:
    found: dict[int, dict[str, float]] = defaultdict(dict)
    for table in tables:
        for name, array in table.values.items():
            if array.dtype.kind != "f" or math.prod(array.shape[2:]) > _MAX_SERIES:
                continue
            for place in np.ndindex(array.shape[2:]):
                axes = zip(table.axes.get(name, ()), place, strict=True)
                tag = "/".join([name, *(f"{dim}_{labels[at]}" for (dim, labels), at in axes)])
                for step, value in zip(table.steps, array[:, lane].T[place[::-1]], strict=True):
                    found[int(step)][tag] = float(value)
    return dict(sorted(found.items()))
