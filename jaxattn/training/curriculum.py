"""Training on other settings of the task, stage by stage."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int
from pydantic import Field, NonNegativeInt

from jaxattn.errors import InputError
from jaxattn.settings import CodePolicy, Traced, flatten, nest, validate
from jaxattn.settings.keys import as_pairs
from jaxattn.tasks import Task
from jaxattn.training.timed import Timed


class Stage(Timed):
    """Some steps that train on other settings of the task. Evaluation keeps the run's own.

    Attributes:
        task: The task's settings that differ in this stage, as in `{lines: 4}`.
        start: The stage has the updates after this step. By default it starts where the one before
            stops, or at 0.
        stop: It has the updates up to the one that leads to this step.
        strength: The share of those updates, chosen by the data seed, that use the stage's
            settings. The others use the run's own, so 0 is the control.
    """

    task: Any  # Pairs of a dotted key and its value, since settings are hashed.
    start: Traced[NonNegativeInt | None] = None  # type: ignore[assignment]
    stop: Traced[NonNegativeInt]
    strength: Traced[Annotated[float, Field(ge=0, le=1)]] = 1.0

    @pydantic.field_validator("task")
    @classmethod
    def _as_pairs(cls, written: Any) -> Any:
        if not isinstance(written, Mapping) or not written:
            raise ValueError("needs the task's settings that differ, as in {lines: 4}.")
        return as_pairs(written)

    def to_dict(self) -> dict[str, Any]:
        plain = super().to_dict()
        return plain | {"task": nest(dict(plain["task"]))}

    def written(self) -> dict[str, Any]:
        return super().written() | {"task": self.to_dict()["task"]}

    def applied_to(self, task: Task) -> Task:
        """Return the run's `task` with this stage's settings."""
        fixed = {"name", "data", *getattr(task, "reading_keys", ())}
        for key, _ in self.task:
            if key in fixed:
                raise InputError(f"a stage cannot change task.{key}. Fork the run instead.")
        return changed_task(task, dict(self.task))


def changed_task(task: Task, changes: Mapping[str, Any]) -> Task:
    """`changes` has dotted keys."""
    written = nest(flatten(task.written()) | dict(changes))
    policy = CodePolicy(may_import=False, overridden=frozenset(f"task.{key}" for key in changes))
    return validate(Task, written, policy)  # type: ignore[type-abstract]


def with_starts(stages: Sequence[Stage]) -> list[Stage]:
    """A stage without a start begins where the one before it stops."""
    timed = []
    previous_stop = 0
    for stage in stages:
        if stage.start is None:
            stage = stage.model_copy(update={"start": previous_stop})
        timed.append(stage)
        previous_stop = stage.stop
    return timed


def require_in_order(stages: Sequence[Stage]) -> None:
    previous_stop = 0
    for index, stage in enumerate(with_starts(stages)):
        assert stage.start is not None
        if stage.stop <= stage.start:
            raise ValueError(
                f"stage {index} of the curriculum is empty: it starts at step {stage.start} and "
                f"stops at {stage.stop}. A stop is a step of the run, and not a length."
            )
        if stage.start < previous_stop:
            raise ValueError(
                f"stages {index - 1} and {index} of the curriculum overlap: one stops at step "
                f"{previous_stop}, and the next starts at {stage.start}. List them in order."
            )
        previous_stop = stage.stop


def stage_at(
    stages: Sequence[Stage], step: Int[Array, ""], chance: Float[Array, ""]
) -> Int[Array, ""]:
    """The stage of the update that leads to `step`, from 1, or 0 for the run's own task.

    `chance` is uniform between 0 and 1.
    """
    acts = [stage.is_due(step) & (chance < stage.strength) for stage in with_starts(stages)]
    return jnp.argmax(jnp.stack([jnp.bool_(False), *acts]))
