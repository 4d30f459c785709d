"""The part of a schedule-free optimiser's state that is a second copy of the weights.

After Defazio et al. (arXiv 2405.15682). Plain steps move `z`, its running average `x` is the
model, and gradients are taken at `y = b1 * x + (1 - b1) * z`. optax holds `y` and `z`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from optax.contrib import ScheduleFreeState, schedule_free_eval_params

from jaxattn.model import Params


def schedule_free_average(opt_state: optax.OptState, params: Params) -> Params:
    """`x`, from the `params` that are trained. Any other optimiser gets back `params` itself."""
    for part in jax.tree.leaves(opt_state, _is_schedule_free):
        if _is_schedule_free(part):
            params = _average_under(part, params)
    return params


def _average_under(state: ScheduleFreeState, params: Params) -> Params:
    def average(z: Any, y: Array) -> Any:
        if _is_masked(z):
            return y
        return schedule_free_eval_params(state._replace(z=z), y)

    return jax.tree.map(average, state.z, params, is_leaf=_is_masked)


def with_steps_scaled(before: optax.OptState, after: optax.OptState, factors: Params) -> Any:
    """The state `after` an update, with the step of `z` scaled as the weights' was.

    Otherwise a frozen head's `z` would move on, and its average with it.
    """

    def scale(old: Any, new: Any, factor: Array) -> Any:
        if _is_masked(old):
            return new
        scaled = old + factor * (new - old)
        return jnp.where(factor == 1, new, scaled.astype(new.dtype))

    def of_part(old: Any, new: Any) -> Any:
        if not _is_schedule_free(old):
            return new
        return new._replace(z=jax.tree.map(scale, old.z, new.z, factors, is_leaf=_is_masked))

    return jax.tree.map(of_part, before, after, is_leaf=_is_schedule_free)


def with_b1_of(fresh: optax.OptState, restored: optax.OptState) -> optax.OptState:
    """The state repeats the setting `b1` for the average to go by, and a fork may change it."""

    def of_part(new: Any, old: Any) -> Any:
        return old._replace(b1=new.b1) if _is_schedule_free(old) else old

    return jax.tree.map(of_part, fresh, restored, is_leaf=_is_schedule_free)


def _is_schedule_free(part: Any) -> bool:
    return isinstance(part, ScheduleFreeState)


def _is_masked(leaf: Any) -> bool:
    """Under `optax.partition`, these are the weights that are left to another optimiser."""
    return isinstance(leaf, optax.MaskedNode)
