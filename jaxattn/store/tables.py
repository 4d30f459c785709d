"""Named arrays over (step, member, ...): what a block records and what a replay returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

Axes = Sequence[tuple[str, Sequence[Any]]]
# Beside results that were measured on copies of steps: how far each copy is from the original.
COPY_DISTANCE = "copy_distance"


@dataclass(frozen=True)
class Table:
    """`values[name]` has the axes step and member, then those named and labelled in `axes`."""

    steps: np.ndarray
    values: dict[str, np.ndarray]
    axes: Mapping[str, Axes] = field(default_factory=dict)

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        """One after another along the step axis. What a table lacks is NaN."""
        filled = [table for table in tables if len(table.steps)]
        if not filled:
            return cls(np.zeros(0, int), {})
        holders = {name: table for table in filled for name in table.values}

        def rows(table: Self, name: str) -> np.ndarray:
            shape = len(table.steps), *holders[name].values[name].shape[1:]
            return table.values[name] if name in table.values else np.full(shape, np.nan, "f")

        values = {name: np.concatenate([rows(table, name) for table in filled]) for name in holders}
        axes = {name: table.axes[name] for name, table in holders.items() if name in table.axes}
        return cls(np.concatenate([table.steps for table in filled]), values, axes)

    def select(self, rows: Any = slice(None), members: Any = slice(None)) -> Self:
        values = {name: array[rows][:, members] for name, array in self.values.items()}
        return type(self)(self.steps[rows], values, self.axes)

    @classmethod
    def side_by_side(cls, tables: Mapping[str, Self]) -> Self:
        """Tables of the same steps as one, each under its key. `part` gives one back."""
        values: dict[str, np.ndarray] = {}
        axes: dict[str, Any] = {}
        for key, table in tables.items():
            values |= {f"{key}/{name}": array for name, array in table.values.items()}
            axes |= {f"{key}/{name}": labels for name, labels in table.axes.items()}
        return cls(next(iter(tables.values())).steps, values, axes)

    def part(self, key: str) -> Self:
        """It has no steps if nothing is under that key."""
        prefix = f"{key}/"
        names = [name.removeprefix(prefix) for name in self.values if name.startswith(prefix)]
        values = {name: self.values[prefix + name] for name in names}
        axes = {name: self.axes.get(prefix + name, ()) for name in names}
        return type(self)(self.steps if names else self.steps[:0], values, axes)

    def in_order(self) -> Self:
        """With its steps sorted, and each only once."""
        _, rows = np.unique(self.steps, return_index=True)
        return self.select(rows)

    def by_step(self, members: int) -> Self:
        """From a row for each step and member, in that order, to a row for each step."""
        steps = self.steps[::members]
        values = {
            name: array.reshape(len(steps), members, *array.shape[2:])
            for name, array in self.values.items()
        }
        return type(self)(steps, values, self.axes)

    def pack(self, prefix: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A JSON index and the arrays, for an .npz file that holds several tables."""
        index = {
            name: [
                [dim, None if list(labels) == list(range(len(labels))) else list(labels)]
                for dim, labels in self.axes.get(name, ())
            ]
            for name in self.values
        }
        arrays = {f"{prefix}.{number}": array for number, array in enumerate(self.values.values())}
        return index, {f"{prefix}.steps": self.steps, **arrays}

    @classmethod
    def unpack(
        cls,
        prefix: str,
        index: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        without: Sequence[str] = (),
    ) -> Self:
        values = {
            name: arrays[f"{prefix}.{number}"]
            for number, name in enumerate(index)
            if name.rpartition("/")[2] not in without
        }
        axes = {
            name: [
                (dim, labels or range(size))
                for (dim, labels), size in zip(index[name], array.shape[2:], strict=True)
            ]
            for name, array in values.items()
        }
        return cls(arrays[f"{prefix}.steps"], values, axes)
