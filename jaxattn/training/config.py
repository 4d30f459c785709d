"""All the settings of a run."""

import json
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxattn.model import Architecture, Transformer
from jaxattn.probes import Probe, Scores
from jaxattn.settings import Settings, Traced
from jaxattn.settings.keys import flatten
from jaxattn.settings.phases import PhaseRules
from jaxattn.settings.schedule import EvaluationSchedule
from jaxattn.settings.tracing import traced_numbers
from jaxattn.tasks import Task
from jaxattn.training.optimizers import LBFGS, AdamW, Optimizer

MAX_STEPS = 10_000_000
HOST_ONLY = ("train.steps", "checkpoint.", "evaluate.every", "evaluate.growth", "phases.")
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Steps = Annotated[int, Field(ge=0, le=MAX_STEPS)]


class Training(Settings):
    steps: Steps = 1000
    batch: PositiveInt = 64
    fixed_batch: bool = False
    learning_rate: Traced[NonNegativeFloat] = 1e-3
    optimizer: Optimizer = AdamW()
    weight_decay: Traced[NonNegativeFloat] = 0.01
    clip_norm: Traced[PositiveFloat | None] = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: Traced[Steps] = 100
    decay_steps: Traced[Steps | None] = None
    final_rate_ratio: Traced[Annotated[float, Field(ge=0, le=1)]] = 0.0
    group_size: int | None = Field(default=None, ge=1, le=1024)
    batch_shards: int = Field(default=1, ge=1, le=1024)
    precision: Literal["float32", "bfloat16"] = "float32"

    @model_validator(mode="after")
    def _shards_are_equal(self) -> Self:
        if self.batch % self.batch_shards:
            raise ValueError(
                f"batch_shards ({self.batch_shards}) must divide batch ({self.batch})."
            )
        return self

    @model_validator(mode="after")
    def _line_search_sees_the_true_loss(self) -> Self:
        is_plain = self.fixed_batch and self.clip_norm is None and not self.weight_decay
        if isinstance(self.optimizer, LBFGS) and not is_plain:
            raise ValueError(
                "lbfgs searches along the exact gradient of one batch. Set "
                "train.fixed_batch=true, train.clip_norm=null and train.weight_decay=0."
            )
        if isinstance(self.optimizer, LBFGS) and self.batch_shards > 1:
            raise ValueError("lbfgs searches along the whole batch. Set train.batch_shards=1.")
        return self

    def idle(self) -> dict[str, str]:
        of_decay = ("decay_steps", "final_rate_ratio") if self.schedule == "constant" else ()
        return dict.fromkeys(of_decay, "schedule=constant")

    def rate(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """The learning rate of the update that leads to `step`."""
        warm = jnp.minimum(step / jnp.maximum(self.warmup_steps, 1), 1)
        if self.schedule == "constant":
            return self.learning_rate * warm
        end = self.steps if self.decay_steps is None else self.decay_steps
        done = jnp.clip(
            (step - 1 - self.warmup_steps) / jnp.maximum(end - self.warmup_steps, 1), 0, 1
        )
        left = 1 - done if self.schedule == "linear" else (1 + jnp.cos(jnp.pi * done)) / 2
        return self.learning_rate * warm * (left + self.final_rate_ratio * (1 - left))


class Checkpointing(Settings):
    every: PositiveInt = 1


class Evaluation(EvaluationSchedule):
    examples: int = Field(default=4096, ge=1, le=1_000_000)
    seed: Seed = 0
    probes: tuple[Probe, ...] = (Scores(),)


class Config(Settings):
    """The typed form of a settings file. docs/settings.md describes each key."""

    task: Task
    model: Architecture = Transformer()
    train: Training = Training()
    checkpoint: Checkpointing = Checkpointing()
    evaluate: Evaluation = Evaluation()
    phases: PhaseRules = PhaseRules()
    seed: Traced[Seed] = 0
    data_seed: Traced[Seed | None] = None
    trained_lengths: tuple[PositiveInt, PositiveInt] | None = None
    sweep: Any = None

    def to_dict(self) -> dict[str, Any]:
        plain = super().to_dict()
        return {key: plain[key] for key in plain if key != "sweep" or self.sweep}

    def filled(self) -> Self:
        """With the settings that follow others made explicit."""
        train = self.train
        end = train.steps if train.decay_steps is None else train.decay_steps
        train = train.model_copy(update={"decay_steps": 0 if train.schedule == "constant" else end})
        data_seed = self.seed if self.data_seed is None else self.data_seed
        return self.model_copy(update={"train": train, "data_seed": data_seed})

    def numbers(self) -> dict[str, np.ndarray]:
        """What compiled code takes as arguments. A task's settings are always static."""
        numbers = traced_numbers(self.filled())
        return {key: value for key, value in numbers.items() if not key.startswith("task.")}

    def family(self) -> str:
        """Equal for members that can share a compilation."""
        shapes = {key: value.shape for key, value in self.numbers().items()}
        static = flatten(self.filled().to_dict()) | shapes
        return json.dumps({key: static[key] for key in static if not key.startswith(HOST_ONLY)})

    def evaluation_key(self) -> str:
        """Equal for members that share an evaluation set."""
        return json.dumps([self.task.to_dict(), self.evaluate.examples, self.evaluate.seed])
