"""Where gradient descent stalls when attention has no softmax.

The `value` solution of the pair task reduces to predicting `A e(c_t)`, with A the transposed table,
by `V sum_j p_j e(c_j)`. Here the target t is the last of the positions j.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.theory.checks import numeric_array, square_matrix, whole_number

Matrix = Float[Array, "category category"]
Point = tuple[Float[Array, " position"], Matrix]  # p and V.

_inner = partial(jnp.vdot, precision="highest")


def reduced_loss(point: Point, target: Matrix) -> Float[Array, ""]:
    """Compute the expected loss of the pair task, reduced to one attention row and a value matrix.

    The reduced model predicts `A e(c_t)` by `V sum_j p_j e(c_j)`. Here e(c) is the one-hot vector
    of a category, the N categories are uniform and independent, and t is the last position. Split V
    and A into their row means, m and a, and the rest, Vc and Ac. The expected squared error is

        (|p|^2 |Vc|^2 - 2 p_t <Vc, Ac> + |Ac|^2) / N + |m sum(p) - a|^2

    Args:
        point: The pair (p, V): the attention on each position, and the value matrix.
        target: The square matrix A, which for a `CategoryPairs` task is `task.table.T`.

    Returns:
        The loss, as a scalar that `jax.grad` can differentiate with respect to `point`.
    """
    target = square_matrix(target, "target")
    if not isinstance(point, tuple | list) or len(point) != 2:
        raise InputError("point must be a pair (p, V), such as one value of stationary_points.")
    attention = numeric_array(point[0], "p")
    value = square_matrix(point[1], "V")
    if attention.ndim != 1 or not attention.size or value.shape != target.shape:
        raise InputError(
            f"The point needs a vector p, and a V of the target's shape, {target.shape}. "
            f"Their shapes are {attention.shape} and {value.shape}."
        )
    value_mean, value = _split_row_means(value)
    target_mean, target = _split_row_means(target)
    spread = _inner(attention, attention) * _inner(value, value) + _inner(target, target)
    spread -= 2 * attention[-1] * _inner(value, target)
    mean_errors = attention.sum() * value_mean - target_mean
    return spread / len(target) + jnp.sum(mean_errors**2)


def stationary_points(target: Matrix, positions: int) -> dict[str, Point]:
    """Construct points at which gradient descent stalls when attention has no softmax.

    At each of them, `reduced_loss` is positive and its gradient is zero. A softmax rules out all
    three, since it makes the attention p positive and sum to 1. After Shin and Matzinger (arXiv
    2501.11765); the formulas are ours.

    Args:
        target: The square matrix A of `reduced_loss`.
        positions: The number of positions that are attended to, 2 or more.

    Returns:
        Three pairs (p, V) by name. At `origin`, both are zero. At `zero_sum`, p sums to zero. At
        `mean_only`, p is zero at the last position, and V gives only the row means of A.
    """
    target = square_matrix(target, "target")
    positions = whole_number(positions, "positions", least=2)
    mean, centred = _split_row_means(target)
    others = 1.0 - jax.nn.one_hot(positions - 1, positions)
    weight = 0.5  # Any weight but 0 does.
    zero_sum_attention = weight * (others - (positions - 1) * (1 - others))
    value = centred * zero_sum_attention[-1] / _inner(zero_sum_attention, zero_sum_attention)
    value_mean = mean * weight * _inner(value, value) / (len(target) * _inner(mean, mean))
    return {
        "origin": (jnp.zeros(positions), jnp.zeros_like(target)),
        "zero_sum": (zero_sum_attention, value + value_mean[:, None]),
        "mean_only": (others / others.sum(), jnp.broadcast_to(mean[:, None], target.shape)),
    }


def _split_row_means(matrix: Matrix) -> tuple[Float[Array, " category"], Matrix]:
    """Split a matrix into the mean of each row and what is left without those."""
    means = matrix.mean(axis=1)
    return means, matrix - means[:, None]
