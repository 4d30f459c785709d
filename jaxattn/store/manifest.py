"""`run.json`: what a run is made of."""

import uuid
from functools import cache
from importlib import metadata
from typing import Any

import pydantic

from jaxattn.settings.keys import look_up
from jaxattn.version import VERSION

FORMAT_VERSION = 3
SET_KEYS = ("sets", "hard_examples", "shallow")  # Under `evaluate`. A stored run may change them.
# What tells the members of a fork apart, beside their settings.
ARM = "arm"
REPEAT = "repeat"
FORK_STEP = "fork_step"
CONTROL = "control"  # The arm that changes nothing.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Origin(pydantic.BaseModel, frozen=True):
    """The member and step of another run from which a forked member goes on.

    Attributes:
        run: The id of that run.
        swept: The parent's swept values that the fork replaced.
        distance: If the fork began from a copy of the parent's state, how far off that was.
        phases: The parent's phases before that step, as its `rules` judged them.
        labels: The member's arm, repeat and fork step, where the fork has those.
        graft: The weights that it took from another step or member of that run.
        changed: For each setting that the fork changed, the old value and the new. Before format 3
            that was not recorded.
    """

    run: str
    member: int
    step: int
    swept: dict[str, Any] = {}
    distance: float | None = None
    phases: list[dict[str, Any]] = []
    rules: dict[str, Any] = {}
    labels: dict[str, Any] = {}
    graft: dict[str, Any] | None = None
    changed: dict[str, list[Any]] | None = None


class Member(pydantic.BaseModel, frozen=True):
    settings: dict[str, Any]
    examples: int
    origin: Origin | None = None

    @property
    def first_step(self) -> int:
        return self.origin.step if self.origin else 0

    @property
    def last_step(self) -> int:
        return self.settings["train"]["steps"]

    @property
    def examples_source(self) -> dict[str, Any]:
        """The settings that decide its evaluation set."""
        evaluate = {key: self.settings["evaluate"][key] for key in ("examples", "seed")}
        return {"task": without_paths(self.settings["task"]), "evaluate": evaluate}

    @property
    def sets_source(self) -> dict[str, Any]:
        """The settings that decide the further sets on which its phases are judged."""
        evaluate = self.settings["evaluate"]
        return self.examples_source | {key: evaluate.get(key) for key in SET_KEYS}

    @property
    def fits_shallow(self) -> bool:
        return fits_shallow(self.settings["task"]["name"], self.settings["evaluate"].get("shallow"))

    @property
    def is_helped(self) -> bool:
        steering = self.settings["train"].get("steering", ())
        return any(may_help(one["name"]) for one in steering)


def fits_shallow(task_name: str, asked: bool | None) -> bool:
    """By default, a shallow model is fitted to a user's own task or examples."""
    if asked is None:
        return ":" in task_name or task_name == "dataset"
    return asked


def may_help(steering_name: str) -> bool:
    """An ablated head is part of what is trained, and a frozen one changes no output."""
    return steering_name not in ("ablate", "freeze")


def without_paths(task: dict[str, Any]) -> dict[str, Any]:
    """A task's data is known by its digest, so the file that it came from may move."""
    paths = ("path", "held_out_path") if "data" in task and "held_out_path" in task else ()
    return {key: value for key, value in task.items() if key not in paths}


class GroupRecord(pydantic.BaseModel, frozen=True):
    """Members that train under one vmap, which is padded to `size` members."""

    members: list[int]
    size: int


class Manifest(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    id: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)
    settings: dict[str, Any] = {}
    swept_keys: list[str] = []
    members: list[Member] = []
    groups: list[GroupRecord] = []
    environments: list[dict[str, str]] = []
    # Settings that a migration gave the run. Its command need not repeat them.
    kept_settings: dict[str, Any] = {}

    def first_step(self, group: int) -> int:
        """The members of a group begin at one step."""
        return self.members[self.groups[group].members[0]].first_step

    def place(self, member: int) -> tuple[int, int]:
        """A member's group, and its index there."""
        return next(
            (index, group.members.index(member))
            for index, group in enumerate(self.groups)
            if member in group.members
        )

    def swept(self, member: int) -> dict[str, Any]:
        """A member's value for each swept key that applies to it."""
        absent = object()
        record = self.members[member]
        values = {key: look_up(record.settings, key, absent) for key in self.swept_keys}
        own = {key: value for key, value in values.items() if value is not absent}
        if record.origin is None:
            return own
        replaced = {f"parent.{key}": value for key, value in record.origin.swept.items()}
        return {"parent": record.origin.member} | record.origin.labels | replaced | own


def library_versions() -> dict[str, str]:
    return {"jaxattn": VERSION} | {name: _version_of(name) for name in _LIBRARIES}


@cache
def _version_of(library: str) -> str:
    return metadata.version(library)
