"""The weights that are trained, where an optimiser is evaluated at others.

A state's `params` are always those that are measured and stored. Such an optimiser keeps the
weights at which it takes gradients among the arrays of its own state.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxattn.errors import InputError
from jaxattn.model import Params
from jaxattn.store import State
from jaxattn.store.migrations import IS_EVALUATED_APART, TRAINING_PARAMS
from jaxattn.training.optimizers import Optimizer
from jaxattn.training.step.opt_state import holds, to_arrays


def training_params(state: State) -> Params:
    """The weights at which the next gradient is taken."""
    flat: dict[str, Any] = dict(state.params)
    if IS_EVALUATED_APART in state.opt_state:
        for name, measured in state.params.items():
            has_diverged = jnp.isnan(measured)
            flat[name] = jnp.where(has_diverged, jnp.nan, state.opt_state[TRAINING_PARAMS + name])
    return unflatten_dict(flat, sep=".")


def state_of(
    optimizer: Optimizer, params: Params, opt_state: optax.OptState, before: State | None = None
) -> State:
    """The state with these trained `params`, after an update from `before` if there was one."""
    trained = flatten_dict(params, sep=".")
    arrays = to_arrays(opt_state)
    has_own_rule = type(optimizer).evaluation_params is not Optimizer.evaluation_params
    if not has_own_rule and not holds(opt_state, optax.contrib.ScheduleFreeState):
        return State(trained, arrays)

    evaluated = optimizer.evaluation_params(opt_state, params)
    if jax.tree.map(_layout, evaluated) != jax.tree.map(_layout, params):
        raise InputError(
            f"{optimizer.name}: evaluation_params must give the names, shapes and types of params."
        )
    arrays |= {TRAINING_PARAMS + name: array for name, array in trained.items()}
    if before is None:
        return State(trained, arrays | {IS_EVALUATED_APART: jnp.int32(1)})
    is_apart = before.opt_state[IS_EVALUATED_APART]  # 0 only in a migrated state.
    measured = jax.tree.map(lambda x, y: jnp.where(is_apart, x, y), evaluated, params)
    return State(flatten_dict(measured, sep="."), arrays | {IS_EVALUATED_APART: is_apart})


def _layout(array: Any) -> str:
    return f"{jnp.result_type(array)}{jnp.shape(array)}"
