"""The suites for `Optimizer`, `Schedule` and `Penalty`."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxattn.conformance.trials import (
    SMALL_MODEL,
    SMALL_TASK,
    as_in_training,
    is_finite,
    on_a_model,
    refuse,
    require_instance,
)
from jaxattn.model.kernels import Kernels
from jaxattn.runtime.compiling import pinned_numerics, shapes_of
from jaxattn.settings import nest
from jaxattn.training.config import MAX_STEPS, Config
from jaxattn.training.optimizers import Optimizer
from jaxattn.training.penalties import Penalty
from jaxattn.training.programs import Programs
from jaxattn.training.schedules import Schedule
from jaxattn.training.step.objective import objective
from jaxattn.training.step.opt_state import arguments_read, holds, rate_used
from jaxattn.training.step.update import initial_state, update

if TYPE_CHECKING:
    from jaxattn.examples import Example
    from jaxattn.model import Architecture, Model
    from jaxattn.tasks import Task

_TRIAL_STEPS = 12
_LEAST_PEAK = 0.05  # A schedule that stays below this is more likely a rate than a factor.


def check_optimizer(optimizer: Optimizer, learning_rate: float = 3e-3) -> None:
    """Raise an `InputError` that says how an optimiser breaks its contract, if it does.

    It trains a small transformer on one batch for a few steps. The state must keep its shapes and
    types, and the loss must fall. A warning says if the rate that it uses cannot be logged.

    Args:
        optimizer: The optimiser, with the settings to test.
        learning_rate: A rate at which it should descend.
    """
    require_instance(optimizer, Optimizer)
    train = {"optimizer": optimizer, "learning_rate": learning_rate, "schedule": "constant"}
    train |= {"warmup_steps": 0, "fixed_batch": True, "clip_norm": None, "weight_decay": 0}
    programs = Programs(Config(task=SMALL_TASK, model=SMALL_MODEL, train=train))
    refuse(optimizer, optimizer_problems(programs))

    def losses(config: Config) -> Any:
        take_step = partial(update, config, programs.signature, Kernels(), 1)
        start = initial_state(config, programs.signature)
        return jax.lax.scan(take_step, start, jnp.arange(1, _TRIAL_STEPS + 1))[1]["train_loss"]

    first, *_, last = as_in_training(programs.config, losses)
    if not last < first:
        refuse(
            optimizer,
            [
                f"the loss goes from {first:.4g} to {last:.4g} in a few steps. Updates are "
                "added to the weights, so end a chain with optax.scale_by_learning_rate"
            ],
        )


def optimizer_problems(programs: Programs, weight_decay: float = 0) -> Iterator[str]:
    """The checks that compile nothing. Settings that the optimiser ignores get a warning."""
    config = programs.config
    train = programs.config.train
    params = nest(programs.state.params)  # Making the state checks what `build` returns.
    name = train.optimizer.name

    def initial(params: Any) -> Any:
        return train.optimizer.build(jnp.float32(1), jnp.float32(1)).init(params)

    def logged_rate(params: Any) -> Any:
        opt_state = initial(params)
        return None if rate_used(train.optimizer, params, opt_state, 1.0) is math.nan else 0

    layout = shapes_of(initial, params)
    if holds(layout, optax.LookaheadState):
        yield "optax.lookahead needs two sets of weights, and a member has one. Leave it out"
    with pinned_numerics():
        take_step = partial(update, config, programs.signature, Kernels(), 1)
        after = jax.eval_shape(take_step, programs.state, np.int32(1))[0].opt_state
        reads_rate, reads_decay, _ = arguments_read(train.optimizer, params)
        is_logged = jax.eval_shape(logged_rate, params) is not None
    for key in programs.state.opt_state.keys() | after.keys():
        old = _described(programs.state.opt_state.get(key))
        new = _described(after.get(key))
        if old != new:
            yield f"an update turns '{key}' in its state from {old} into {new}. Keep its type"
    if not is_logged:
        warnings.warn(
            f"{name} sets its own learning rates, so the logged learning_rate is NaN. Use the one "
            "that `build` is given, with a jaxattn.Schedule, or wrap the transformation in "
            "optax.inject_hyperparams.",
            stacklevel=1,
        )
    elif not reads_rate:
        warnings.warn(
            f"train.learning_rate and train.schedule have no effect with {name}.", stacklevel=1
        )
    if weight_decay and not reads_decay:
        warnings.warn(
            f"train.weight_decay={weight_decay} has no effect with {name}, which ignores it. "
            "Use it in `build`, or set it to 0.",
            stacklevel=1,
        )


def clipping_problems(programs: Programs) -> Iterator[str]:
    """A line search, or Polyak's step, needs the gradient of the very value that it is given."""
    train = programs.config.train
    params = nest(programs.param_shapes)
    with pinned_numerics():
        _, _, reads_value = arguments_read(train.optimizer, params)
    layout = shapes_of(lambda at: train.optimizer.build(1.0, 1.0).init(at), params)
    only_watches_value = holds(layout, optax.contrib.ReduceLROnPlateauState)
    if reads_value and not only_watches_value and train.clip_norm is not None:
        yield (
            "it compares the objective with its gradient, which is clipped, so its steps would be "
            "wrong. Set train.clip_norm=null"
        )


def _described(leaf: Any) -> str:
    return "nothing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"


def check_schedule(schedule: Schedule, steps: int = 1000) -> None:
    """Raise an `InputError` that says how a schedule breaks its contract, if it does.

    It must give one finite factor, not below 0, at each step. Training applies this check too.

    Args:
        schedule: The schedule, with the settings to test.
        steps: The length of the run that it is for.
    """
    require_instance(schedule, Schedule)
    config = Config(task=SMALL_TASK, train={"schedule": schedule, "steps": steps})
    refuse(schedule, schedule_problems(config))


def schedule_problems(config: Config) -> Iterator[str]:
    steps = max(config.train.steps, 1)
    counts = np.concatenate([np.linspace(0, steps - 1, 4096), np.geomspace(1, MAX_STEPS, 4096)])

    def factors(traced: Any) -> Any:
        return jax.vmap(traced.train.schedule.build())(jnp.asarray(counts, jnp.int32))

    found = as_in_training(config, factors)
    if np.shape(found) != counts.shape:
        yield "it must give one number for each step"
    for at in np.flatnonzero(~(np.isfinite(found) & (found >= 0)) & (counts < steps)):
        yield f"after {int(counts[at])} updates it gives {found[at]}, and needs 0 or more"
    peak = np.nanmax(found)
    if peak < _LEAST_PEAK:
        warnings.warn(
            f"train.schedule peaks at {peak:.3g}. It is a factor on train.learning_rate, so the "
            f"rate peaks at {peak * config.train.learning_rate:.3g}. Let the schedule peak at 1.",
            stacklevel=1,
        )


def check_penalty(
    penalty: Penalty, task: "Task | None" = None, architecture: "Architecture | None" = None
) -> None:
    """Raise an `InputError` that says how a penalty breaks its contract, if it does.

    Its value must be one finite number, with a gradient that is finite and not 0. Training warns if
    a penalty of yours fails this check.

    Args:
        penalty: The penalty, with the settings to test.
        task: The task to test it on. By default a short `index` task.
        architecture: The network to test it on. By default a small transformer.
    """
    require_instance(penalty, Penalty)
    settings = {"task": task or SMALL_TASK, "model": architecture or SMALL_MODEL}
    refuse(
        penalty, penalty_problems(Programs(Config(**settings, train={"penalties": [penalty]})), 0)
    )


def penalty_problems(programs: Programs, index: int) -> Iterator[str]:
    def value_and_gradients(config: Config, model: "Model", batch: "Example") -> Any:
        penalty = config.train.penalties[index].model_copy(update={"weight": 1.0})
        alone = config.model_copy(
            update={"train": config.train.model_copy(update={"penalties": (penalty,)})}
        )

        def value(params: Any) -> Any:
            return objective(params, model, alone, batch, jnp.int32(penalty.start + 1))[1][
                penalty.log_name
            ]

        return jax.value_and_grad(value)(model.params)

    value, gradients = on_a_model(programs, value_and_gradients)
    if not is_finite((value, gradients)):
        yield (
            f"its {'gradient' if is_finite(value) else 'value'} is not finite. A pattern is 0 at "
            "masked keys, so add a little before taking its logarithm or root"
        )
    elif not any(map(np.any, jax.tree.leaves(gradients))):
        yield "its gradient is 0 at random weights, so it may never act. Avoid argmax"
