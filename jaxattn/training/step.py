"""One member's mathematics: initialisation, one update, and a stretch of updates."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Int

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model, Signature
from jaxattn.model.kernels import Kernels
from jaxattn.randomness import seeded_key
from jaxattn.store.blocks import State
from jaxattn.store.checksum import checksum
from jaxattn.tasks import Task
from jaxattn.training.config import Config
from jaxattn.training.gradients import loss_and_gradients, mean_loss

# Separate streams, so that equal seeds do not give equal random numbers.
_INIT, _TRAIN, _EVALUATE, _DROPOUT = range(4)
_NO_UPDATE = dict.fromkeys(("train_loss", "gradient_norm", "learning_rate"), np.float32(np.nan))


def _key(stream: int, seed: Any) -> Array:
    return jax.random.fold_in(seeded_key(seed), stream)


def signature_of(task: Task) -> Signature:
    trained, held_out = (
        jax.eval_shape(partial(task.batch, size=1, held_out=held_out), jax.random.key(0)).tokens
        for held_out in (False, True)
    )
    sizes = len(task.vocabulary), len(task.outputs)
    return Signature(*sizes, trained.shape[1:], task.relation, held_out.shape[1])


def training_batch(config: Config, step: Int[Array, ""]) -> Example:
    """The batch of the update that leads to `step`: a pure function of the data seed and step."""
    task, size = config.task, config.train.batch

    def draw(seed: Array, step: Array) -> Example:
        return task.batch(jax.random.fold_in(_key(_TRAIN, seed), step), size)

    return _once_for_equal_seeds(draw)(config.data_seed, 1 if config.train.fixed_batch else step)


def _once_for_equal_seeds(draw: Callable[[Array, Array], Example]) -> Callable:
    """Under vmap, lanes that all have one seed, as in a sweep over bases, share a single draw."""
    shared = jax.custom_batching.custom_vmap(draw)

    @shared.def_vmap
    def by_lane(lanes: int, is_mapped: list[bool], seeds: Array, steps: Array) -> tuple:
        each = jax.vmap(draw, [0 if mapped else None for mapped in is_mapped])

        def once(seeds: Array, step: Array) -> Example:
            return jax.tree.map(lambda one: jax.lax.broadcast(one, [lanes]), draw(seeds[0], step))

        if lanes > 1 and not is_mapped[1]:
            batches = jax.lax.cond(jnp.all(seeds == seeds[0]), once, each, seeds, steps)
        else:
            batches = each(seeds, steps)
        return batches, jax.tree.map(lambda _: True, batches)

    return shared


def evaluation_batch(config: Config) -> Example:
    key = _key(_EVALUATE, config.evaluate.seed)
    return config.task.batch(key, config.evaluate.examples, held_out=True)


def model_of(
    config: Config, signature: Signature, kernels: Kernels, params: dict[str, Any]
) -> Model:
    return Model(config.model, signature, unflatten_dict(params, sep="."), kernels=kernels)


def is_finite(params: dict[str, Any]) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(array).all() for array in params.values()]).all()


def initial_state(config: Config, signature: Signature) -> State:
    params = Model.init(config.model, signature, _key(_INIT, config.seed)).params
    _require_storable(params)
    optimizer = config.train.optimizer.build(0.0, config.train.weight_decay).init(params)
    return State(flatten_dict(params, sep="."), _named_leaves(optimizer))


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


def _named_leaves(tree: Any) -> dict[str, Any]:
    """Optax's named tuples and tuples do not survive storage, but string keys do."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def update(
    config: Config,
    signature: Signature,
    kernels: Kernels,
    span: int,
    state: State,
    step: Int[Array, ""],
) -> tuple[State, dict[str, Array]]:
    """The state at `step` from the one before, and that update's log.

    Clipping happens here, inside the vmap, so one member's NaN cannot reach another.
    """
    train, batch = config.train, training_batch(config, step)
    dropout_key = jax.random.fold_in(_key(_DROPOUT, config.seed), step)
    model = replace(model_of(config, signature, kernels, state.params), dropout_key=dropout_key)

    loss, gradients = loss_and_gradients(model, config.task, batch, train.batch_shards, span)
    gradients = config.model.without_frozen(gradients)
    norm = optax.tree.norm(gradients)
    if train.clip_norm is not None:
        gradients = optax.tree.scale(jnp.minimum(1, train.clip_norm / norm), gradients)

    rate = train.rate(step)
    optimizer = optax.with_extra_args_support(train.optimizer.build(rate, train.weight_decay))
    layout = jax.eval_shape(optimizer.init, model.params)
    memory = jax.tree.map_with_path(lambda path, _: state.optimizer[_name(path)], layout)
    loss_of = partial(mean_loss, model=model, task=config.task, batch=batch)
    line_search = {"value": loss, "grad": gradients, "value_fn": loss_of}
    changes, memory = optimizer.update(gradients, memory, model.params, **line_search)
    changes = config.model.without_frozen(changes)  # Momentum and weight decay would move them.
    params = flatten_dict(optax.apply_updates(model.params, changes), sep=".")

    # A diverged member becomes all NaN, so that it can never pass for a working one.
    sound = jnp.isfinite(loss) & jnp.isfinite(norm) & is_finite(params)
    params = {name: jnp.where(sound, array, jnp.nan) for name, array in params.items()}
    log = {"train_loss": loss, "gradient_norm": norm, "learning_rate": rate, "finite": sound}
    return State(params, _named_leaves(memory)), log


def advance(
    take_step: Callable[[State, Array], tuple[State, dict[str, Array]]],
    capacity: int,
    state: State,
    start: Int[Array, ""],
    count: Int[Array, ""],
) -> tuple[State, tuple[dict[str, Array], dict[str, Array]]]:
    """Take `count` steps after `start`, keeping each one's parameters and log in `capacity` rows.

    `count` is traced, so one loop body runs every step however training is cut into stretches.
    That is why resumed and recomputed steps have the same bits.
    """

    def with_row(rows: Any, index: Int[Array, ""], row: Any) -> Any:
        return jax.tree.map(
            lambda array, new: jax.lax.dynamic_update_index_in_dim(array, new, index, 0), rows, row
        )

    def body(index: Int[Array, ""], carry: tuple) -> tuple:
        before, params, logs = carry
        after, log = take_step(before, start + index + 1)
        # Parameters are kept one turn late, once the loop has carried them. Otherwise XLA may
        # compute the update anew for each of its uses, and round each one differently.
        return after, with_row(params, index - 1, before.params), with_row(logs, index, log)

    blank = state.params, _NO_UPDATE | {"finite": np.False_}
    rows = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), blank)
    state, params, logs = jax.lax.fori_loop(0, count, body, (state, *rows))
    params = with_row(params, count - 1, state.params)
    return state, (params, logs | {"checksum": jax.vmap(checksum)(params)})


def blank_log(params: dict[str, Any]) -> dict[str, Any]:
    """The log of a step that no update led to."""
    return _NO_UPDATE | {"checksum": checksum(params), "finite": is_finite(params)}
