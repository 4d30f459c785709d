"""TensorBoard logging: one series per member, derived from the stored blocks."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.errors import InputError
from jaxattn.store.files import remove
from jaxattn.store.tables import Table
from jaxattn.training.group import Group

_MAX_SERIES = 256  # Per measurement. Larger ones, such as attention patterns, are not curves.


class TensorBoardLog:
    def __init__(self, path: Path) -> None:
        try:
            from tensorboard.summary.writer.record_writer import RecordWriter  # noqa: F401
        except ImportError:
            raise InputError(
                "TensorBoard logging needs the `tensorboard` extra: pip install tensorboard."
            ) from None
        self.path = path

    def rewrite(self, group: Group) -> None:
        """Start again from the blocks, so that a resumed run has no step twice and none missing."""
        for member in group.members:
            remove(self.path / f"member_{member}")
        for block in group.folder.blocks():
            self.add(group, block.table("log"), block.table("evaluations"))

    def add(self, group: Group, *tables: Table) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        for lane, member in enumerate(group.members):
            # TensorBoard follows one growing file per series; its own writer starts a new one.
            path = self.path / f"member_{member}" / "events.out.tfevents.jaxattn"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                for table in tables:
                    for row, step in enumerate(table.steps):
                        summary = {"value": _scalars(table, row, lane)}
                        event = Event(wall_time=time.time(), step=int(step), summary=summary)
                        RecordWriter(file).write(event.SerializeToString())


def _scalars(table: Table, row: int, lane: int) -> list[dict[str, Any]]:
    scalars = []
    for name, array in table.values.items():
        values, axes = array[row, lane], table.axes.get(name, ())
        if array.dtype.kind == "f" and values.size <= _MAX_SERIES:
            for place, value in np.ndenumerate(values):
                parts = (
                    f"{dim}_{labels[at]}" for (dim, labels), at in zip(axes, place, strict=True)
                )
                scalars.append({"tag": "/".join([name, *parts]), "simple_value": float(value)})
    return scalars
