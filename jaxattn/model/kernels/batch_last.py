"""The same operations, laid out for a small model on a CPU.

A head's matrices are too small to fill a vector register, but the batch is not. So each operation
works on arrays whose last axis is the batch. The model still sees the usual order of axes: the
transposes between two operations cancel. All this pays only where XLA respects optimisation
barriers, which `runtime.compiling` sees to.

With `own_gradients`, an operation uses the backward pass that is written here, and not JAX's.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float


# These three unroll to many operations. Under `jit`, layers of one shape share the tracing of them.
@partial(jax.jit, static_argnames=("spec", "own_gradients"))
def einsum(spec: str, left: Array, right: Array, own_gradients: bool) -> Array:
    given = spec.replace("->", ",").split(",")
    laid_out = tuple(_laid_out(axes) for axes in given)
    left = _moved(left, given[0], laid_out[0])
    right = _moved(right, given[1], laid_out[1])
    contract = _contract if own_gradients else _contract.fun
    return _moved(contract(laid_out, left, right), laid_out[2], given[2])


@partial(jax.jit, static_argnames="own_gradients")
def softmax(logits: Float[Array, "*axes"], own_gradients: bool) -> Float[Array, "*axes"]:
    normalise = _softmax if own_gradients else _softmax.fun
    pattern = normalise(_moved(logits, "bhqk", "hqkb"))
    return _moved(pattern, "hqkb", "bhqk")


@partial(jax.jit, static_argnames=("epsilon", "own_gradients"))
def rms_norm(hidden: Array, gain: Array, epsilon: float, own_gradients: bool) -> Array:
    normalise = _rms_norm if own_gradients else _rms_norm.fun
    return normalise(hidden.T, gain, epsilon).T


def reshape_features(
    array: Float[Array, "batch position ..."], features: tuple[int, ...]
) -> Float[Array, "batch position ..."]:
    # A reshape in the usual order would keep the transposes around it from cancelling.
    laid_out = jnp.moveaxis(array, (0, 1), (-1, -2))
    reshaped = laid_out.reshape(*features, *laid_out.shape[-2:])
    return jnp.moveaxis(reshaped, (-1, -2), (0, 1))


def materialise(hidden: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    stored = in_memory(hidden.T)
    return _as_shaped(stored).T  # This second constraint holds for the gradient.


def in_memory(array: Array) -> Array:
    """Store an array as it is shaped. XLA would else recompute or reorder it for each reader."""
    return jax.lax.optimization_barrier(_as_shaped(array))


def _as_shaped(array: Array) -> Array:
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))


def _laid_out(axes: str) -> str:
    """Order an einsum's axes: features, then positions, then the batch."""
    return "".join(sorted(axes, key="qkb".find))


def _moved(array: Array, axes: str, order: str) -> Array:
    """Transpose an array from `axes` to `order`. Axes that it lacks get the size 1."""
    array = array.transpose([axes.index(axis) for axis in order if axis in axes])
    return jnp.expand_dims(array, [at for at, axis in enumerate(order) if axis not in axes])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _contract(axes: tuple[str, ...], left: Array, right: Array) -> Array:
    """An einsum of the first two `axes` into the third. Each axis is in two of them at least."""
    left_axes, right_axes, result_axes = axes
    left = in_memory(left)
    right = in_memory(right)
    summed = "".join(axis for axis in left_axes if axis not in result_axes)
    if not summed:
        return _moved(left, left_axes, result_axes) * _moved(right, right_axes, result_axes)

    batched = set(left_axes) & set(right_axes) & set(result_axes)
    if not batched:
        operands = [(left, left_axes), (right, right_axes)]
        return in_memory(_matrix_product(operands, summed, result_axes))

    # XLA does not vectorise a sum over a leading axis, but does so when its terms are spelt out.
    left_slices = _slices(left, left_axes, summed, result_axes)
    right_slices = _slices(right, right_axes, summed, result_axes)
    terms = map(jnp.multiply, left_slices, right_slices)
    return in_memory(reduce(jnp.add, terms))


def _slices(array: Array, axes: str, along: str, order: str) -> list[Array]:
    """Cut an array at each index of the axes `along`, and put the other axes in this `order`."""
    if not along:
        return [_moved(array, axes, order)]
    other_axes = axes.replace(along[0], "")
    slices = []
    for row in jnp.unstack(array, axis=axes.index(along[0])):
        slices += _slices(row, other_axes, along[1:], order)
    return slices


def _contract_forward(axes: tuple[str, ...], left: Array, right: Array) -> tuple:
    return _contract(axes, left, right), (in_memory(left), in_memory(right))


def _contract_backward(axes: tuple[str, ...], operands: tuple, cotangent: Array) -> tuple:
    left, right = operands
    left_axes, right_axes, result_axes = axes
    left_gradient = _contract((result_axes, right_axes, left_axes), cotangent, right)
    right_gradient = _contract((left_axes, result_axes, right_axes), left, cotangent)
    return left_gradient, right_gradient


_contract.defvjp(_contract_forward, _contract_backward)


def _matrix_product(operands: list[tuple[Array, str]], summed: str, result: str) -> Array:
    """Contract as two plain matrices, which XLA multiplies in place, transposed or not."""
    matrices = []
    summed_axes = []
    shape: list[int] = []
    # The operand that has the result's first axis goes on the left.
    for array, axes in sorted(operands, key=lambda operand: result[0] not in operand[1]):
        if axes.startswith(summed):
            cut = len(summed)
            summed_axes.append([0])
            shape += array.shape[cut:]
        else:
            cut = len(axes) - len(summed)
            summed_axes.append([1])
            shape += array.shape[:cut]
        matrices.append(jax.lax.collapse(jax.lax.collapse(array, cut), 0, cut))
    return jnp.tensordot(matrices[0], matrices[1], summed_axes).reshape(shape)


def _over_keys(combine: Callable, array: Float[Array, "head query key batch"]) -> Array:
    return in_memory(reduce(combine, jnp.unstack(array, axis=2)))[:, :, None]


@jax.custom_vjp
def _softmax(logits: Float[Array, "head query key batch"]) -> Float[Array, "head query key batch"]:
    logits = in_memory(logits)
    weights = in_memory(jnp.exp(logits - _over_keys(jnp.maximum, logits)))
    return in_memory(weights / _over_keys(jnp.add, weights))


def _softmax_forward(logits: Array) -> tuple[Array, Array]:
    pattern = _softmax(logits)
    return pattern, pattern


def _softmax_backward(pattern: Array, cotangent: Array) -> tuple[Array]:
    return (pattern * (cotangent - _over_keys(jnp.add, pattern * cotangent)),)


_softmax.defvjp(_softmax_forward, _softmax_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rms_norm(hidden: Float[Array, "width position batch"], gain: Array, epsilon: float) -> Array:
    return _rms_norm_forward(hidden, gain, epsilon)[0]


def _rms_norm_forward(hidden: Array, gain: Array, epsilon: float) -> tuple[Array, tuple]:
    hidden = in_memory(hidden)
    mean_square = _contract.fun(("wkb", "wkb", "kb"), hidden, hidden) / len(gain)
    factor = in_memory(jax.lax.rsqrt(mean_square + epsilon))
    normed = in_memory(hidden * factor[None] * gain[:, None, None])
    return normed, (hidden, gain, factor)


def _rms_norm_backward(_: float, residuals: tuple, cotangent: Array) -> tuple:
    hidden, gain, factor = residuals
    cotangent = in_memory(cotangent)
    products = in_memory(cotangent * hidden).reshape(len(gain), -1)
    inward = in_memory((gain @ products).reshape(factor.shape) * factor**3 / len(gain))
    hidden_gradient = cotangent * factor[None] * gain[:, None, None] - hidden * inward[None]
    gain_gradient = products @ factor.ravel()
    return hidden_gradient, gain_gradient


_rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)
