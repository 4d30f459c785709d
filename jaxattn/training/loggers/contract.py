"""The contract that every logger keeps, and the thread that feeds them."""

import math
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np

from jaxattn.settings import MAX_MEMBERS
from jaxattn.store import Block, RunFolder, Table
from jaxattn.training.group import Group

Scalars = Mapping[int, Mapping[str, float]]  # By step, in order, and then by name.
_MAX_SERIES = 256  # Per measurement. Larger ones, such as attention patterns, are not curves.


class Logger(ABC):
    """It is given each member's whole history, from its first step, whenever training starts.

    Attributes:
        most_live: How many members it follows while they train. The others come one at a time,
            when their group has ended.
        takes_every_step: Whether it gets the training log between evaluations too.
    """

    most_live: ClassVar[int] = MAX_MEMBERS
    takes_every_step: ClassVar[bool] = True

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
        self._logger = logger
        self._thread = ThreadPoolExecutor(1)
        self._live: dict[Group, Sequence[int]] = {}  # Members that are begun and not yet ended.
        self._next_step: dict[Group, int] = {}
        self._has_failed = False
        self._is_cancelled = False

    def follow(self, group: Group, is_last: bool = False) -> None:
        """Log those of the group's blocks that are new."""
        self._thread.submit(self._guarded, self._catch_up, group, is_last)

    def close(self, wait: bool) -> None:
        self._is_cancelled = not wait
        self._thread.shutdown(cancel_futures=not wait)
        for group in list(self._live):
            self._guarded(self._end_live, group)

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
        if group not in self._live:
            self._begin_live(group)
        live = self._live[group]
        for block in _blocks_from(group, self._next_step[group]):
            if live:
                curves = self._curves(block)
                for index, member in enumerate(live):
                    self._logger.log(member, _scalars(curves, index))
            self._next_step[group] = block.last + 1
        if is_last:
            self._end_live(group)
            if len(live) < len(group.members):
                self._log_in_turn(group, first_index=len(live))

    def _begin_live(self, group: Group) -> None:
        room = self._logger.most_live - sum(map(len, self._live.values()))
        live = group.members[:room]
        self._live[group] = live
        self._next_step[group] = group.first_step
        for member in live:
            self._logger.begin(member)

    def _end_live(self, group: Group) -> None:
        for member in self._live.pop(group):
            self._logger.end(member)

    def _log_in_turn(self, group: Group, first_index: int) -> None:
        history = [self._curves(block) for block in _blocks_from(group, group.first_step)]
        for index in range(first_index, len(group.members)):
            if self._is_cancelled:
                return
            member = group.members[index]
            self._logger.begin(member)
            for curves in history:
                self._logger.log(member, _scalars(curves, index))
            self._logger.end(member)

    def _curves(self, block: Block) -> list[Table]:
        log = block.table("log")
        evaluations = block.table("evaluations")
        if not self._logger.takes_every_step:
            log = log.select(np.isin(log.steps, evaluations.steps))
        return [_only_curves(log), _only_curves(evaluations)]


def _blocks_from(group: Group, step: int) -> Iterator[Block]:
    """The blocks that follow on from `step`. One after a gap waits its turn."""
    for block in group.folder.blocks():
        if block.first == step:
            yield block
            step = block.last + 1


def _only_curves(table: Table) -> Table:
    values = {
        name: array
        for name, array in table.values.items()
        if array.dtype.kind == "f" and math.prod(array.shape[2:]) <= _MAX_SERIES
    }
    return Table(table.steps, values, table.axes)


def _scalars(tables: Sequence[Table], index: int) -> Scalars:
    found: dict[int, dict[str, float]] = defaultdict(dict)
    for table in tables:
        for name, array in table.values.items():
            for place in np.ndindex(array.shape[2:]):
                axes = zip(table.axes.get(name, ()), place, strict=True)
                tag = "/".join([name, *(f"{dim}_{labels[at]}" for (dim, labels), at in axes)])
                for step, value in zip(table.steps, array[:, index].T[place[::-1]], strict=True):
                    found[int(step)][tag] = float(value)
    return dict(sorted(found.items()))
