"""Whether a run is being trained, has stopped or has finished, and how far it is."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from jaxattn.analysis.timeline import Timeline
from jaxattn.runs.records import Records
from jaxattn.store import writers


class Status(NamedTuple):
    """How far training is.

    Attributes:
        state: `stopped` if a member was left midway, and `waiting` if some have only not begun.
        step: The last saved step of the furthest member that is not finished, out of `steps`.
        updated: When a step was last saved, in seconds since 1970.
    """

    state: Literal["finished", "training", "stopped", "waiting"]
    step: int
    steps: int
    finished_members: int
    members: int
    updated: float | None

    def describe(self) -> str:
        opening = {
            "finished": "Finished",
            "training": "Still training",
            "stopped": "Training has stopped",
            "waiting": "Nothing is training. Members are waiting",
        }[self.state]
        text = f"{opening} at step {self.step:,} of {self.steps:,}"
        if 0 < self.finished_members < self.members:
            text += f", with {self.finished_members} of {self.members} members finished"
        text += "."
        if self.state == "stopped":
            text += " Repeat its command to go on."
        if self.updated:
            text += (
                f" Last update: {datetime.fromtimestamp(self.updated, UTC):%Y-%m-%d %H:%M:%S} UTC."
            )
        return text


def is_being_written(records: Records) -> bool:
    return bool(writers(records.folder.path))


def status_of(records: Records, timelines: Sequence[Timeline], has_writer: bool) -> Status:
    """Ask for `has_writer` before reading the timelines, or a run that just ended seems stopped."""
    unfinished = [timeline for timeline in timelines if not timeline.finished]
    furthest = max(unfinished or timelines, key=lambda timeline: timeline.last_step or 0)
    state: Literal["finished", "training", "stopped", "waiting"] = "waiting"
    if not unfinished:
        state = "finished"
    elif has_writer:
        state = "training"
    elif any(timeline.last_step is not None for timeline in unfinished):
        state = "stopped"
    group, _ = records.manifest.place(furthest.member)
    folders = records.folder.path.glob("groups/*")
    return Status(
        state=state,
        step=max(records.reached([group]).stop - 1, 0),
        steps=records.manifest.members[furthest.member].last_step,
        finished_members=len(timelines) - len(unfinished),
        members=len(timelines),
        updated=max((folder.stat().st_mtime for folder in folders), default=None),
    )
