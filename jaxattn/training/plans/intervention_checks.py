"""Refusing steering, penalties and stages that could not act as they are written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxattn.errors import InputError
from jaxattn.model import Model
from jaxattn.model.heads import require_heads
from jaxattn.runtime.compiling import pinned_numerics, shapes_of
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks.finite import FiniteTask, example_batch
from jaxattn.training.config import Config
from jaxattn.training.curriculum import with_starts
from jaxattn.training.penalties import HeadPenalty
from jaxattn.training.programs import Programs
from jaxattn.training.steering import Aimed, visible_in
from jaxattn.training.step.batches import evaluation_batch
from jaxattn.training.timed import Timed

_TRIAL_EXAMPLES = 256


def require_possible(programs: Programs, members: Sequence[Config]) -> None:
    for config in members:
        _require_timely("steering", config.train.steering, config.train.steps)
        _require_timely("curriculum", with_starts(config.train.curriculum), config.train.steps)
    _require_stages_fit(programs)
    require_steerable(programs, members)


def _require_timely(key: str, interventions: Sequence[Timed], steps: int) -> None:
    for index, intervention in enumerate(interventions):
        if intervention.start >= max(steps, 1):
            raise InputError(
                f"train.{key}.{index} starts at step {intervention.start}, and the run ends at "
                f"{steps}, so it would never act. Start it sooner, drop it, or train for longer."
            )


def require_steerable(programs: Programs, members: Sequence[Config]) -> None:
    """The heads that steering and penalties name must exist, and see what they are aimed at."""
    named: dict[Timed, str] = {}
    for config in members:
        for index, steering in enumerate(config.train.steering):
            named[steering] = f"train.steering.{index}"
        for index, penalty in enumerate(config.train.penalties):
            if isinstance(penalty, HeadPenalty):
                named[penalty] = f"train.penalties.{index}"
    for one, key in named.items():
        with _blamed_on(key):
            programs.once(("steerable", one), partial(_require_heads_and_aim, programs, one))


def _require_heads_and_aim(programs: Programs, one: Any) -> None:
    config = programs.config
    counts = list[int]()

    def unsteered() -> Model:
        return Model.init(config.model, programs.signature, seeded_key(0))

    def sees_its_aim() -> list[Any]:
        batch = example_batch(config.task, seeded_key(0), _TRIAL_EXAMPLES)
        batch = jax.tree.map(jax.numpy.asarray, batch)
        model = unsteered()
        visible = (visible_in(model, layer, batch) for layer in model.attention_layers())
        return [one.targets(config.task, batch, keys).any() for keys in visible]

    def count_heads() -> list[int]:
        shapes_of(lambda: counts.extend(a.geometry.heads for a in unsteered().attention_layers()))
        return counts

    heads = programs.once("heads", count_heads)
    if not heads:
        raise InputError(f"{config.model.name} has no heads. Build it with jaxattn.Attention.")
    require_heads(one.heads or (), heads)
    if isinstance(one, Aimed):
        with pinned_numerics():
            aim = one.offset, one.role, one.at
            sees = programs.once(("aim", aim), lambda: jax.device_get(jax.jit(sees_its_aim)()))
        blind = [layer for layer, _ in one.heads if not sees[layer]]
        if blind:
            queries = f"layer {blind[0]} at {one.at}" if one.at else f"layer {blind[0]}"
            keys = f"the role {one.role}" if one.role else f"a key at offset {one.offset}"
            raise InputError(
                f"no query of {queries} sees {keys}, so it would never act. Aim at a key that it "
                "sees: offset 1 is the previous token."
            )


def _require_stages_fit(programs: Programs) -> None:
    config = programs.config
    plain = config.train.model_copy(update={"curriculum": ()})
    for at, stage in enumerate(config.train.curriculum):
        with _blamed_on(f"train.curriculum.{at}.task"):
            task = stage.applied_to(config.task)
            if not task.has_tokens_of(config.task):
                raise InputError("it changes what the tokens mean. Keep the task's vocabulary.")
            changes = {"task": task, "train": plain, "trained_lengths": programs.signature.lengths}
            Programs(config.model_copy(update=changes)).require_weights_of(programs)
            if isinstance(task, FiniteTask) and isinstance(config.task, FiniteTask):
                held_out = evaluation_batch(config)
                if np.any(task.are_trained_on(held_out) & ~config.task.are_trained_on(held_out)):
                    raise InputError("it trains on held-out examples. Keep the run's split.")


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None
