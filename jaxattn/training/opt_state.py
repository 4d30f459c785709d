"""An optax state as named 32-bit arrays, which can be stored, and what it says about an update."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from jaxattn.model import Params
from jaxattn.training.optimizers import Optimizer


def to_arrays(opt_state: optax.OptState) -> dict[str, Any]:
    """Optax's tuples do not survive storage, and checksums need words. No value changes."""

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

    return jax.tree.map_with_path(restore, jax.tree.map(jnp.asarray, fresh))


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"


def holds(opt_state: optax.OptState, *kinds: type) -> bool:
    """Whether the state of one of these kinds of transformation is part of `opt_state`."""
    parts = jax.tree.leaves(opt_state, lambda part: isinstance(part, kinds))
    return any(isinstance(part, kinds) for part in parts)


def extra_arguments(
    opt_state: optax.OptState, value: Any, gradients: Params, value_fn: Any
) -> dict:
    """What optax's line searches, and Sophia, ask for besides the gradients."""
    is_sophia = holds(
        opt_state, optax.contrib.HutchinsonState
    )  # A line search refuses its argument.
    return {"value": value, "grad": gradients, "obj_fn" if is_sophia else "value_fn": value_fn}


def arguments_read(optimizer: Optimizer, params: Params) -> list[bool]:
    """Whether an update depends on the learning rate, and on the weight decay, that it is given."""

    def update(rate: Array, weight_decay: Array, arrays: dict[str, Array], params: Params) -> Any:
        built = optax.with_extra_args_support(optimizer.build(rate, weight_decay))
        opt_state = from_arrays(arrays, built.init(params))
        extra = extra_arguments(opt_state, jnp.float32(1), params, optax.tree.norm)
        return built.update(params, opt_state, params, **extra)[0]

    arrays = jax.eval_shape(
        lambda x, params: to_arrays(optimizer.build(x, x).init(params)), 1.0, params
    )
    return dce_jaxpr(jax.make_jaxpr(update)(1.0, 1.0, arrays, params).jaxpr, True)[1][:2]


def rate_used(optimizer: Optimizer, params: Params, opt_state: optax.OptState, given: Any) -> Any:
    """The learning rate of the update that left `opt_state`, or None if it cannot be known."""
    if injected := optax.tree.get_all_with_path(opt_state, "learning_rate", _is_number):
        return injected[0][1].astype(jnp.float32) if len(injected) == 1 else None
    is_given = (
        not holds(opt_state, optax.ScaleByScheduleState) and arguments_read(optimizer, params)[0]
    )
    return given if is_given else None


def _is_number(path: tuple, value: Any) -> bool:
    return getattr(value, "shape", None) == ()
