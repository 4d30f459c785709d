"""All the settings of a run."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxattn.errors import InputError, suggest
from jaxattn.model import Architecture, Transformer
from jaxattn.probes import Probe, Scores
from jaxattn.settings import EvaluationSchedule, HostOnly, Settings, Static, Traced, tracing
from jaxattn.settings.keys import as_pairs, flatten, nest
from jaxattn.settings.phases import AUTO, PhaseRules
from jaxattn.store.manifest import SET_KEYS, fits_shallow, may_help
from jaxattn.tasks import Task
from jaxattn.tasks.finite import FiniteTask
from jaxattn.training.curriculum import Stage, changed_task, require_in_order
from jaxattn.training.optimizers import LBFGS, AdamW, Optimizer
from jaxattn.training.penalties import Penalty
from jaxattn.training.schedules import Schedule, warmup_then_decay
from jaxattn.training.steering import Ablation, Freeze, Steering, require_no_overlap

MAX_STEPS = 10_000_000
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Steps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
_SCHEDULES = ("constant", "linear", "cosine")


class Training(Settings):
    """How each member is trained.

    Attributes:
        steps: The number of updates.
        batch: The number of examples in each update. A finite task is gone through by epochs, and
            `all` is each of its training examples once.
        fixed_batch: Whether to train on the first batch at every step.
        learning_rate: The peak learning rate.
        optimizer: The optimiser.
        weight_decay: Decoupled weight decay, on every parameter.
        clip_norm: The largest norm of a member's whole gradient. `null` turns clipping off.
        schedule: What the rate does after the warm-up: `cosine` or `linear` decay, or `constant`.
            A `Schedule` of your own replaces the warm-up too.
        warmup_steps: The rate rises linearly to its peak over this many steps. A shorter run never
            reaches the peak.
        decay_steps: The step at which decay ends. By default it is `steps`.
        final_rate_ratio: The rate after decay, as a share of the peak.
        penalties: Terms to add to the task's loss, each from a start step to a stop.
        steering: Changes to chosen heads, each from a start step to a stop.
        curriculum: Stages that train on other settings of the task, in order.
        group_size: How many members train under one `vmap`. By default 1 to 4 on a CPU. On
            accelerators, each gets a group that is as wide as its share and its memory allow.
        batch_shards: Cut each batch into this many parts, for several devices or for less memory.
        precision: `tensorfloat32` (TF32, on an accelerator) or `bfloat16` rounds the operands of
            the model's matrix products, in training only. All else stays `float32`.
    """

    steps: HostOnly[Steps] = 1000
    batch: PositiveInt | Literal["all"] = 64
    fixed_batch: bool = False
    learning_rate: Traced[NonNegativeFloat] = 1e-3
    optimizer: Optimizer = AdamW()
    weight_decay: Traced[NonNegativeFloat] = 0.01
    clip_norm: Traced[PositiveFloat | None] = 1.0
    schedule: Literal["constant", "linear", "cosine"] | Schedule = "cosine"
    warmup_steps: Traced[Steps] = 100
    decay_steps: Traced[Steps | None] = None
    final_rate_ratio: Traced[Annotated[float, Field(ge=0, le=1)]] = 0.0
    penalties: tuple[Penalty, ...] = ()
    steering: tuple[Steering, ...] = ()
    curriculum: tuple[Stage, ...] = ()
    group_size: int | None = Field(default=None, ge=1, le=1024)
    batch_shards: int = Field(default=1, ge=1, le=1024)
    precision: Literal["float32", "tensorfloat32", "bfloat16"] = "float32"

    @pydantic.field_validator("schedule", mode="plain")
    @classmethod
    def _built_in_schedules_are_names(cls, written: Any, info: pydantic.ValidationInfo) -> Any:
        section = written if isinstance(written, dict) else {"name": written}
        name = section.get("name", "cosine")
        if isinstance(name, Schedule | type) or ":" in str(name):
            return Schedule.model_validate(written, context=info.context)
        name = str(name).lower()
        if name not in _SCHEDULES:
            raise ValueError(f"there is no schedule '{name}'. {suggest(name, _SCHEDULES)}")
        # A built-in one has no settings. A sweep drops those that are for another member's.
        Settings.model_validate({key: value for key, value in section.items() if key != "name"})
        return name

    @pydantic.model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if len(set(self.terms)) < len(self.terms):
            raise ValueError("two penalties have one name in the log. Give each its own label.")
        require_no_overlap(self.steering)
        require_in_order(self.curriculum)
        if self.batch != "all" and self.batch % self.batch_shards:
            raise ValueError(
                f"batch_shards ({self.batch_shards}) must divide batch ({self.batch})."
            )
        is_one_batch = self.fixed_batch or self.batch == "all"
        is_plain = is_one_batch and self.clip_norm is None and not self.weight_decay
        if isinstance(self.optimizer, LBFGS) and not is_plain:
            raise ValueError(
                "lbfgs searches along the exact gradient of one batch. Set "
                "train.fixed_batch=true, train.clip_norm=null and train.weight_decay=0."
            )
        if isinstance(self.optimizer, LBFGS) and self.batch_shards > 1:
            raise ValueError("lbfgs searches along the whole batch. Set train.batch_shards=1.")
        return self

    def unused(self) -> dict[str, str]:
        of_decay = () if self.decays else ("decay_steps", "final_rate_ratio")
        unused = {"fixed_batch": "batch=all"} if self.batch == "all" else {}
        if isinstance(self.schedule, Schedule):
            return unused | dict.fromkeys(
                ("warmup_steps", *of_decay), f"schedule={self.schedule.name}"
            )
        return unused | dict.fromkeys(of_decay, "schedule=constant")

    @property
    def decays(self) -> bool:
        """Whether the schedule is one that ends at `decay_steps`."""
        return self.schedule in ("linear", "cosine")

    @property
    def terms(self) -> list[str]:
        """The names of the objective's terms in the log."""
        return ["train_loss", *(penalty.log_name for penalty in self.penalties)]

    def rate(self, step: Int[Array, ""]) -> Float[Array, ""]:
        """Return the learning rate of the update that leads to `step`."""
        if isinstance(self.schedule, Schedule):
            factor = self.schedule.build()
        else:
            factor = warmup_then_decay(
                self.schedule,
                warmup_steps=self.warmup_steps,
                decay_steps=self.steps if self.decay_steps is None else self.decay_steps,
                final_ratio=self.final_rate_ratio,
            )
        return self.learning_rate * jnp.asarray(factor(step - 1), jnp.float32)


class Checkpointing(Settings):
    """Which steps are stored. The others are recomputed when they are asked for.

    Attributes:
        every: Store every k-th step. The ends of blocks are always stored.
    """

    every: PositiveInt = 1


class Evaluation(EvaluationSchedule):
    """What is measured during training, on which examples, and at which steps.

    Attributes:
        examples: The size of the evaluation set, which all members of a task share. A finite task
            gives at most all of its held-out examples.
        seed: The seed that draws the evaluation set.
        sets: Further evaluation sets, each as the task's settings that differ, as in
            `{longer: {lines: 16}}`. Repeating a run's command with one more adds it.
        hard_examples: How many examples that no shortcut gets right are drawn for each level, where
            the evaluation set has under half as many. By default a quarter of `examples`, up to
            1,000.
        shallow: Whether to fit a linear model, whose guess is the heuristic `shallow`. By default
            that is done for your own tasks and tables.
        probes: The probes to record, besides `accuracy`.
        locate: Whether training ends by locating each phase's boundary to the step. Otherwise it
            falls on the next evaluation, which saves a large sweep much of its time.
    """

    examples: int = Field(default=4096, ge=1, le=1_000_000)
    seed: Seed = 0
    probes: Static[tuple[Probe, ...]] = (Scores(),)
    locate: HostOnly[bool] = True
    sets: Any = None  # Pairs of a dotted key and its value, since settings are hashed.
    hard_examples: int | None = Field(default=None, ge=0, le=1_000_000)
    shallow: bool | None = None

    @pydantic.field_validator("sets")
    @classmethod
    def _as_pairs(cls, written: Any) -> Any:
        if not written:
            return None
        is_nested = isinstance(written, Mapping) and all(
            isinstance(changes, Mapping) and changes for changes in written.values()
        )
        if not is_nested:
            raise ValueError("needs a name and the task's settings, as in {longer: {lines: 16}}.")
        return as_pairs(written)

    @property
    def hard_count(self) -> int:
        """How many hard examples are wanted for each level."""
        return min(1000, self.examples // 4) if self.hard_examples is None else self.hard_examples

    def to_dict(self) -> dict[str, Any]:
        plain = super().to_dict()
        sets = plain.pop("sets")
        return plain | {"sets": nest(dict(sets))} if sets else plain

    def written(self) -> dict[str, Any]:
        written = super().written()
        return written | {"sets": self.to_dict()["sets"]} if self.sets else written


class Config(Settings):
    """All the settings of a run: the typed form of a settings file. `train` takes one.

    Attributes:
        task: What the members learn.
        model: The network.
        train: How each member is trained.
        checkpoint: Which steps are stored.
        evaluate: What is measured during training.
        phases: The thresholds that divide training into phases.
        seed: The seed of the initial weights and of dropout, and of the batches unless `data_seed`
            is set.
        data_seed: The seed of the training batches. By default it is `seed`.
        trained_lengths: The lengths of a training and an evaluation example, which `base_angle`,
            `length_scaling` and position tables go by. By default they are the task's. A fork or a
            replay under another task sets them to the parent's.
        sweep: Lists of values by dotted key. Each combination of them is a member.

    Example:
        >>> import jaxattn
        >>> config = jaxattn.Config(task="index", model=jaxattn.Transformer(layers=1), seed=3)
        >>> config.to_dict()["model"]["position"]["name"]
        'rope'
    """

    task: Static[Task]
    model: Architecture = Transformer()
    train: Training = Training()
    checkpoint: HostOnly[Checkpointing] = Checkpointing()
    evaluate: Evaluation = Evaluation()
    phases: HostOnly[PhaseRules] = PhaseRules()
    seed: Traced[Seed] = 0
    data_seed: Traced[Seed | None] = None
    trained_lengths: tuple[PositiveInt, PositiveInt] | None = None
    sweep: Any = None

    @property
    def batch_size(self) -> int:
        """The number of examples in each update."""
        if self.train.batch != "all":
            return self.train.batch
        if not isinstance(self.task, FiniteTask):
            raise InputError(
                f"train.batch=all needs a finite set of examples, and the task {self.task.name} "
                "draws new ones without end. Give a number, or list them in the task `dataset`."
            )
        count = self.task.count(held_out=False)
        if count % self.train.batch_shards:
            raise InputError(f"train.batch_shards must divide the {count} training examples.")
        return count

    @property
    def tasks(self) -> list[Task]:
        """The run's own task, and then that of each stage of its curriculum."""
        return [self.task, *(stage.applied_to(self.task) for stage in self.train.curriculum)]

    def in_stage(self, stage: int) -> Self:
        """Return a copy whose task is that of a `stage` of the curriculum, counted from 1."""
        return self.model_copy(update={"task": self.tasks[stage]})

    @property
    def evaluation_size(self) -> int:
        """The number of examples in the evaluation set."""
        if isinstance(self.task, FiniteTask):
            return min(self.evaluate.examples, self.task.count(held_out=True))
        return self.evaluate.examples

    @property
    def named_sets(self) -> list[tuple[str, dict[str, Any]]]:
        """The name of each of `evaluate.sets`, with its changes to the task by dotted key."""
        sets = self.evaluate.to_dict().get("sets", {})
        return [(name, flatten(changes)) for name, changes in sets.items()]

    @property
    def has_own_task(self) -> bool:
        """Whether the task is the user's own code or examples."""
        return fits_shallow(self.task.name, asked=None)

    @property
    def is_helped(self) -> bool:
        """Whether some steering may answer in place of the weights."""
        return any(may_help(steering.name) for steering in self.train.steering)

    def for_set(self, changes: Mapping[str, Any], trained_lengths: tuple[int, int]) -> Self:
        """Return the settings under which the weights alone are measured on a further set.

        Args:
            changes: The task's settings that differ there, by dotted key.
            trained_lengths: The lengths that the network's angles and tables go by.
        """
        steering = tuple(one for one in self.train.steering if not may_help(one.name))
        plain = {"steering": steering, "curriculum": ()}
        updates: dict[str, Any] = {"train": self.train.model_copy(update=plain)}
        if changes:
            updates["task"] = changed_task(self.task, changes)
            updates["trained_lengths"] = trained_lengths
        return self.model_copy(update=updates)

    def judged_by(self) -> str | None:
        """Return the stratum whose worst level decides the phases, or None if all are pooled."""
        name = self.task.difficulty_stratum if self.phases.by == AUTO else self.phases.by
        if name is not None and name not in self.task.strata:
            raise InputError(
                f"phases.by: the task {self.task.name} has no stratum '{name}'. "
                f"{suggest(name, [*self.task.strata, 'null'])}"
            )
        return name

    def to_dict(self) -> dict[str, Any]:
        plain = super().to_dict()
        return {key: plain[key] for key in plain if key != "sweep" or self.sweep}

    def filled(self) -> Self:
        """Return a copy in which the settings that follow others are explicit."""
        train = self.train
        end = train.steps if train.decay_steps is None else train.decay_steps
        train = train.model_copy(update={"decay_steps": end if train.decays else 0})
        data_seed = self.seed if self.data_seed is None else self.data_seed
        return self.model_copy(update={"train": train, "data_seed": data_seed})

    def as_trained(self) -> Self:
        """Return a `filled` copy in which ablated and frozen heads are spelt as steering."""
        config = self.filled()
        if not isinstance(self.model, Transformer):
            return config
        steering = list(self.train.steering)
        if self.model.ablated_heads:
            steering.append(Ablation(heads=self.model.ablated_heads))
        if self.model.frozen_heads:
            steering.append(Freeze(heads=self.model.frozen_heads, stop_gradient=True))
        model = self.model.model_copy(update={"ablated_heads": None, "frozen_heads": None})
        train = config.train.model_copy(update={"steering": tuple(steering)})
        return config.model_copy(update={"model": model, "train": train})

    def numbers(self) -> dict[str, np.ndarray]:
        """Return the traced settings, which compiled code takes as arguments."""
        return tracing.traced_numbers(self.as_trained())

    def compile_key(self) -> str:
        """Return text that is equal for members that can share a compilation."""
        shapes = {key: value.shape for key, value in self.numbers().items()}
        blanks = dict.fromkeys(tracing.host_only_keys(self)) | shapes
        return json.dumps(tracing.with_numbers(self.as_trained(), blanks).to_dict())

    def evaluation_key(self) -> str:
        """Return text that is equal for members that share an evaluation set."""
        evaluate = self.evaluate.to_dict()
        decisive = [evaluate.get(key) for key in ("examples", "seed", *SET_KEYS)]
        return json.dumps([self.task.to_dict(), *decisive])
