"""Where gradient descent stalls when attention has no softmax.

The `value` solution of the pair task reduces to predicting `A e(c_t)`, with A the transposed table,
by `V sum_j p_j e(c_j)`. Here the target t is the last of the positions j.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.theory.checks import numeric_array, square_matrix, whole_number

Matrix = Float[Array, "category category"]
Point = tuple[Float[Array, " position"], Matrix]  # p and V.


def reduced_loss(point: Point, target: Matrix) -> Float[Array, ""]:
    """The expected squared error over uniform categories, in closed form."""
    target = square_matrix(target, "target")
    if not isinstance(point, tuple | list) or len(point) != 2:
        raise InputError("point must be a pair (p, V), such as one value of stationary_points.")
    attention, value = numeric_array(point[0], "p"), square_matrix(point[1], "V")
    if attention.ndim != 1 or not attention.size or value.shape != target.shape:
        raise InputError(
            f"The point needs a vector p, and a V of the target's shape, {target.shape}. "
            f"Their shapes are {attention.shape} and {value.shape}."
        )
    (value_mean, value), (target_mean, target) = _split(value), _split(target)
    spread = jnp.vdot(attention, attention) * jnp.vdot(value, value) + jnp.vdot(target, target)
    spread -= 2 * attention[-1] * jnp.vdot(value, target)
    return spread / len(target) + jnp.sum((attention.sum() * value_mean - target_mean) ** 2)


def stationary_points(target: Matrix, positions: int) -> dict[str, Point]:
    """`origin`, `zero_sum` and `mean_only`: each has no gradient and a positive loss."""
    target, positions = square_matrix(target, "target"), whole_number(positions, "positions", 2)
    mean, centred = _split(target)
    others, weight = 1.0 - jax.nn.one_hot(positions - 1, positions), 0.5  # Any weight but 0 does.
    balanced = weight * (others - (positions - 1) * (1 - others))
    value = centred * balanced[-1] / jnp.vdot(balanced, balanced)
    value_mean = mean * weight * jnp.vdot(value, value) / (len(target) * jnp.vdot(mean, mean))
    return {
        "origin": (jnp.zeros(positions), jnp.zeros_like(target)),
        "zero_sum": (balanced, value + value_mean[:, None]),
        "mean_only": (others / others.sum(), jnp.broadcast_to(mean[:, None], target.shape)),
    }


def _split(matrix: Matrix) -> tuple[Float[Array, " category"], Matrix]:
    means = matrix.mean(axis=1)
    return means, matrix - means[:, None]
