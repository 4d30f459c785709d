"""TensorBoard: a series for each member."""

import time
from pathlib import Path

from jaxattn.errors import extra
from jaxattn.runtime.files import remove
from jaxattn.store import RunFolder
from jaxattn.training.loggers.contract import Logger, Scalars


class TensorBoard(Logger):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        extra("tensorboard", "tensorboard")
        self._writer = extra("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter
        self._event = extra("tensorboard.compat.proto.event_pb2", "tensorboard").Event

    def begin(self, member: int) -> None:
        remove(self._path(member).parent)
        self._path(member).parent.mkdir(parents=True)

    def log(self, member: int, scalars: Scalars) -> None:
        with self._path(member).open("ab") as file:
            for step, values in scalars.items():
                summary = {"value": [{"tag": k, "simple_value": v} for k, v in values.items()]}
                event = self._event(wall_time=time.time(), step=step, summary=summary)
                self._writer(file).write(event.SerializeToString())

    def end(self, member: int) -> None:
        """Its file is closed after each write."""

    def _path(self, member: int) -> Path:
        """TensorBoard follows one growing file for a series. Its own writer starts new ones."""
        return self.folder.path / "tensorboard" / f"member_{member}" / "events.out.tfevents.jaxattn"
