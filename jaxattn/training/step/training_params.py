"""The weights that are trained, where an optimiser is evaluated at others.

A state's `params` are always those that are measured and stored. Such an optimiser keeps the
weights at which it takes gradients among the arrays of its own state.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxattn.errors import InputError
from jaxattn.model import Params
from jaxattn.store import State
from jaxattn.training.optimizers import Optimizer
from jaxattn.training.step.opt_state import holds, to_arrays

_PREFIX = "training_params."
_IS_EVALUATED_APART = "is_evaluated_apart"  # 0 only in a state from `with_training_params`.


def training_params(state: State) -> Params:
    """The weights at which the next gradient is taken."""
    flat: dict[str, Any] = dict(state.params)
    if _IS_EVALUATED_APART in state.opt_state:
        for name, measured in state.params.items():
            has_diverged = jnp.isnan(measured)
            flat[name] = jnp.where(has_diverged, jnp.nan, state.opt_state[_PREFIX + name])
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
    arrays |= {_PREFIX + name: array for name, array in trained.items()}
    if before is None:
        return State(trained, arrays | {_IS_EVALUATED_APART: jnp.int32(1)})
    is_apart = before.opt_state[_IS_EVALUATED_APART]
    measured = jax.tree.map(lambda x, y: jnp.where(is_apart, x, y), evaluated, params)
    return State(flatten_dict(measured, sep="."), arrays | {_IS_EVALUATED_APART: is_apart})


def with_training_params(stored: State, shapes: State) -> State:
    """A group's stored state in the layout of `shapes`.

    Up to version 0.2.0, a schedule-free run stored the weights that it trained. It goes on so,
    since its checksums and its curves are of those.
    """
    if _IS_EVALUATED_APART in stored.opt_state or _IS_EVALUATED_APART not in shapes.opt_state:
        return stored
    members = len(next(iter(stored.params.values())))
    added = {_PREFIX + name: array for name, array in stored.params.items()}
    added[_IS_EVALUATED_APART] = np.zeros(members, np.int32)
    return State(stored.params, stored.opt_state | added)


def _layout(array: Any) -> str:
    return f"{jnp.result_type(array)}{jnp.shape(array)}"
