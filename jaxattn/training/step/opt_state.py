"""An optax state as named 32-bit arrays, which can be stored, and what it says about an update."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from jaxattn.model import Params
from jaxattn.training.optimizers import Optimizer
from jaxattn.training.schedule_free import with_b1_of, with_steps_scaled


def to_arrays(opt_state: optax.OptState) -> dict[str, Any]:
    """Flatten an optax state to 32-bit arrays by path, for storage and checksums."""

    def as_words(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(leaf)
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf if leaf.dtype.itemsize == 4 else leaf.astype("float32" if is_float else "int32")

    leaves = jax.tree.leaves_with_path(jax.tree.map(jnp.asarray, opt_state))
    return {_name(path): as_words(leaf) for path, leaf in leaves if leaf.size}


def from_arrays(arrays: dict[str, Any], fresh: optax.OptState) -> optax.OptState:
    """Undo `to_arrays`. Injected hyperparameters come from `fresh`, which has this step's rate."""

    def restore(path: tuple, leaf: Array) -> Array:
        if not leaf.size or jax.tree_util.GetAttrKey("hyperparams") in path:
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(arrays[_name(path)], impl=jax.random.key_impl(leaf))
        return arrays[_name(path)].astype(leaf.dtype)

    fresh = jax.tree.map(jnp.asarray, fresh)
    return with_b1_of(fresh, jax.tree.map_with_path(restore, fresh))


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"


def holds(opt_state: optax.OptState, *kinds: type) -> bool:
    """Whether the state of one of these kinds of transformation is part of `opt_state`."""
    parts = jax.tree.leaves(opt_state, lambda part: isinstance(part, kinds))
    return any(isinstance(part, kinds) for part in parts)


def optimise(
    transformation: optax.GradientTransformation,
    gradients: Params,
    arrays: dict[str, Any],
    params: Params,
    value: Array,
    value_fn: Callable[[Params], Array],
) -> tuple[Params, optax.OptState]:
    """One optax update from the stored state `arrays`. Line searches use `value` and `value_fn`."""
    transformation = optax.with_extra_args_support(transformation)
    opt_state = from_arrays(arrays, transformation.init(params))
    is_sophia = holds(opt_state, optax.contrib.HutchinsonState)  # It has its own word for it.
    extra = {"grad": gradients, "value": value, "obj_fn" if is_sophia else "value_fn": value_fn}
    return transformation.update(gradients, opt_state, params, **extra)


def restrained_state(
    opt_state: optax.OptState,
    arrays: dict[str, Any],
    params: Params,
    restrain: Callable[[Params], Params],
) -> optax.OptState:
    """Hold back a copy of the weights in a state, which was `arrays`, as their updates are."""
    if not holds(opt_state, optax.contrib.ScheduleFreeState):
        return opt_state
    factors = restrain(optax.tree.ones_like(params))
    return with_steps_scaled(from_arrays(arrays, opt_state), opt_state, factors)


def arguments_read(optimizer: Optimizer, params: Params) -> list[bool]:
    """Whether an update depends on the rate, the weight decay and the objective's value."""

    def update(numbers: tuple, arrays: dict[str, Array], params: Params) -> Params:
        rate, decay, value = numbers
        transformation = optimizer.build(rate, decay)
        return optimise(transformation, params, arrays, params, value, optax.tree.norm)[0]

    arrays = jax.eval_shape(lambda at: to_arrays(optimizer.build(1.0, 1.0).init(at)), params)
    ones = 1.0, 1.0, jnp.float32(1)
    return dce_jaxpr(jax.make_jaxpr(update)(ones, arrays, params).jaxpr, True)[1][:3]


def rate_used(optimizer: Optimizer, params: Params, opt_state: optax.OptState, given: Any) -> Any:
    """The learning rate of the update that left `opt_state`, or NaN if it cannot be known."""
    injected = optax.tree.get_all_with_path(opt_state, "learning_rate", _is_number)
    if injected:
        return injected[0][1].astype(jnp.float32) if len(injected) == 1 else math.nan
    has_schedule = holds(opt_state, optax.ScaleByScheduleState)
    return math.nan if has_schedule or not arguments_read(optimizer, params)[0] else given


def _is_number(path: tuple, value: Any) -> bool:
    return getattr(value, "shape", None) == ()
