"""One member's mathematics: initialisation, one update, and a chunk of updates."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int

from jaxattn.errors import InputError
from jaxattn.model import Model, Params, Signature
from jaxattn.model.kernels import Kernels
from jaxattn.settings import is_users
from jaxattn.store import State
from jaxattn.store.checksum import checksum
from jaxattn.training.config import Config
from jaxattn.training.curriculum import stage_at
from jaxattn.training.steering import restrained, restrained_gradients, steered
from jaxattn.training.step.batches import CURRICULUM, DROPOUT, INIT, stream_key, training_batch
from jaxattn.training.step.objective import objective, objective_and_gradients
from jaxattn.training.step.opt_state import holds, optimise, rate_used, restrained_state
from jaxattn.training.step.training_params import state_of, training_params


def update(
    config: Config,
    signature: Signature,
    kernels: Kernels,
    span: int,
    state: State,
    step: Int[Array, ""],
    data: Sequence[Any] | None = None,
) -> tuple[State, dict[str, Array]]:
    """The state at `step` from the one before, and that update's log.

    `data` has the arrays of each of `config.tasks`. Without it they are compiled in.
    """
    in_stage = partial(update_in_stage, config, signature, kernels, span)
    if not config.train.curriculum:
        return in_stage(0, state, step, data)

    due = stage_of(config, step)
    result = (state, blank_log(config))
    for stage in range(len(config.tasks)):
        # Under vmap a switch would run every stage. A loop of one turn or none runs only those
        # that some member is in. The turn reads the loop's own values, or XLA would hoist it out.
        def turn(zero: Array, carry: tuple, stage: int = stage) -> tuple:
            return in_stage(stage, carry[0], step + zero, data)

        result = jax.lax.fori_loop(0, (due == stage).astype(int), turn, result)
    return result


def stage_of(config: Config, step: Int[Array, ""]) -> Int[Array, ""]:
    """Which of `config.tasks` the update that leads to `step` trains on."""
    key = jax.random.fold_in(stream_key(CURRICULUM, config.data_seed), step)
    return stage_at(config.train.curriculum, step, jax.random.uniform(key))


def update_in_stage(
    config: Config,
    signature: Signature,
    kernels: Kernels,
    span: int,
    stage: int,
    state: State,
    step: Int[Array, ""],
    data: Sequence[Any] | None,
    weights: Float[Array, " batch"] | None = None,
) -> tuple[State, dict[str, Array]]:
    """`weights` are factors on the examples' losses.

    Clipping happens here, inside the vmap, so one member's NaN cannot reach another.
    """
    config = config.in_stage(stage)
    if stage:
        signature = replace(signature, relation=config.task.relation)
    train = config.train
    batch = training_batch(config, step, data and data[stage])
    params = training_params(state)
    dropout_key = jax.random.fold_in(stream_key(DROPOUT, config.seed), step)
    model = Model(config.model, signature, params, dropout_key=dropout_key, kernels=kernels)
    model = steered(model, train.steering, config.task, step - 1)

    (value, terms), gradients = objective_and_gradients(model, config, batch, step, span, weights)
    gradients = restrained_gradients(gradients, model, train.steering, step)
    norm = optax.tree.norm(gradients)
    if train.clip_norm is not None:
        size = norm
        if is_users(type(train.optimizer)):
            # A NaN factor would spread to every entry, and `optax.zero_nans` would drop them all.
            size = optax.tree.norm(jax.tree.map(jnp.nan_to_num, gradients))
        gradients = optax.tree.scale(jnp.minimum(1, train.clip_norm / size), gradients)

    rate = train.rate(step)
    twice_differentiable = replace(model, kernels=Kernels(kernels.precision))

    def value_at(moved: Params) -> Array:
        return objective(moved, twice_differentiable, config, batch, step, weights)[0]

    updates, opt_state = optimise(
        train.optimizer.build(rate, train.weight_decay),
        gradients,
        state.opt_state,
        params,
        value=value,
        value_fn=value_at,
    )

    def restrain(changes: Params) -> Params:
        return restrained(changes, model, train.steering, step)

    stepped = optax.apply_updates(params, restrain(updates))
    opt_state = restrained_state(opt_state, state.opt_state, params, restrain)
    after = state_of(train.optimizer, stepped, opt_state, before=state)
    if is_users(type(train.optimizer)):
        rate = rate_used(train.optimizer, params, opt_state, rate)

    # A diverged member becomes all NaN, so that it can never pass for a working one.
    skips_bad_steps = holds(opt_state, optax.ApplyIfFiniteState, optax.ZeroNansState)
    has_sound_gradient = skips_bad_steps or jnp.isfinite(value) & jnp.isfinite(norm)
    finite = has_sound_gradient & is_finite(after.params)
    measured: dict[str, Any] = {
        name: jnp.where(finite, array, jnp.nan) for name, array in after.params.items()
    }
    log = {"gradient_norm": norm, "learning_rate": rate, "finite": finite}
    return State(measured, after.opt_state), terms | log


def advance(
    take_step: Callable[[State, Array], tuple[State, dict[str, Array]]],
    config: Config,
    rows: int,
    state: State,
    start: Int[Array, ""],
    count: Int[Array, ""],
    row_of: Int[Array, " step"],
) -> tuple[State, dict[str, Array], dict[str, Array]]:
    """Take `count` steps after `start`. Give the state, `rows` of weights, and each step's log.

    The weights of the i-th step go to row `row_of[i]`, where a later step may replace them. That
    and `count` are traced, so one loop body runs every step, however training is cut into chunks
    and whichever steps are kept. That is why resumed and recomputed steps have the same bits.
    """

    def with_row(table: Any, index: Int[Array, ""], row: Any) -> Any:
        return jax.tree.map(
            lambda *x: jax.lax.dynamic_update_index_in_dim(*x, index, 0), table, row
        )

    def blank(row: Any, length: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), row)

    def record(index: Int[Array, ""], params: Any, weights: Any, checksums: Array) -> tuple:
        return with_row(weights, row_of[index], params), checksums.at[index].set(checksum(params))

    def body(index: Int[Array, ""], carry: tuple) -> tuple:
        before, logs, weights, checksums = carry
        after, log = take_step(before, start + index + 1)
        # Each turn records the weights that it was given. Recording the new ones would let XLA
        # compute the update twice, and round the copies differently. What the first turn records
        # is later replaced, or left unused.
        previous = jnp.maximum(index - 1, 0)
        logs = with_row(logs, index, log)
        weights, checksums = record(previous, before.params, weights, checksums)
        return after, logs, weights, checksums

    steps = len(row_of)
    logs = blank(blank_log(config), steps)
    weights = blank(state.params, rows)
    checksums = jnp.zeros(steps, "uint32")
    carry = jax.lax.fori_loop(0, count, body, (state, logs, weights, checksums))
    state, logs, weights, checksums = carry
    weights, checksums = record(count - 1, state.params, weights, checksums)
    return state, weights, logs | {"checksum": checksums}


def blank_log(config: Config) -> dict[str, Any]:
    """The log of a step that no update led to."""
    names = *config.train.terms, "gradient_norm", "learning_rate"
    return dict.fromkeys(names, np.float32(np.nan)) | {"finite": np.False_}


def first_log(config: Config, params: dict[str, np.ndarray]) -> dict[str, Any]:
    """The log of a member's first step, made on the host."""
    finite = all(np.isfinite(array).all() for array in params.values())
    return blank_log(config) | {"checksum": checksum(params), "finite": finite}


def is_finite(params: dict[str, Any]) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(array).all() for array in params.values()]).all()


def initial_params(config: Config, signature: Signature) -> dict[str, Any]:
    params = Model.init(config.model, signature, stream_key(INIT, config.seed)).params
    _require_storable(params)
    return flatten_dict(params, sep=".")


def initial_state(config: Config, signature: Signature) -> State:
    params = initial_params(config, signature)
    return State(params, fresh_opt_state(config, params))


def fresh_opt_state(config: Config, params: dict[str, Array]) -> dict[str, Any]:
    optimizer = config.train.optimizer.build(config.train.learning_rate, config.train.weight_decay)
    if not hasattr(optimizer, "init"):
        raise InputError(f"{config.train.optimizer.name}: build must return an optax optimiser.")
    nested = unflatten_dict(params, sep=".")
    return state_of(config.train.optimizer, nested, optimizer.init(nested)).opt_state


def _require_storable(params: dict[str, Any]) -> None:
    """Arrays are stored by their dotted paths, and checksummed as 32-bit words."""
    for path, array in flatten_dict(params).items():
        if not all(isinstance(name, str) and re.fullmatch(r"[^./]+", name) for name in path):
            problem = "needs a name without dots or slashes. Use underscores"
        elif getattr(array, "dtype", None) != jnp.float32:
            problem = "must be a float32 array"
        elif not array.size:
            problem = f"has the shape {array.shape}, and Orbax stores no empty array. Leave it out"
        else:
            continue
        raise InputError(
            f"The parameter {path[-1]!r} of {'.'.join(map(str, path[:-1]))} {problem}."
        )
