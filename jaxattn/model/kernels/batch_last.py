"""The same operations, laid out for a small model on a CPU.

A head's matrices are too small to fill a vector register, but the batch is not. So each operation
works on arrays whose last axis is the batch. The model still sees the usual order of axes: the
transposes between two operations cancel. All this pays only where XLA respects optimisation
barriers, which `training.compiling` sees to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int

from jaxattn.model.kernels.plain import Kernels

_MOST_TOKENS = 128  # Past this, a gather beats a product with one-hot vectors.


@dataclass(frozen=True)
class BatchLast(Kernels):
    """`own_gradients` are faster than JAX's, but rule out forward-mode differentiation."""

    own_gradients: bool = False

    def einsum(self, spec: str, left: Array, right: Array) -> Array:
        return _einsum(spec, self.own_gradients, left, right)

    def embed(
        self, table: Float[Array, "token width"], parts: Int[Array, "batch length part"]
    ) -> Float[Array, "batch length width"]:
        if len(table) > _MOST_TOKENS:
            return super().embed(table, parts)
        each = [jax.nn.one_hot(part, len(table), axis=0) for part in in_memory(parts.T)]
        return self.einsum("tkb,tw->bkw", reduce(jnp.add, each), table)

    def reshape_features(
        self, array: Float[Array, "batch position ..."], features: tuple[int, ...]
    ) -> Float[Array, "batch position ..."]:
        # A reshape in the usual order would keep the transposes around it from cancelling.
        laid = jnp.moveaxis(array, (0, 1), (-1, -2))
        return jnp.moveaxis(laid.reshape(*features, *laid.shape[-2:]), (-1, -2), (0, 1))

    def rms_norm(
        self, hidden: Float[Array, "*axes width"], gain: Float[Array, " width"], epsilon: float
    ) -> Float[Array, "*axes width"]:
        return _rms_norm_over_width(self.own_gradients, hidden, gain, epsilon)

    def softmax(self, logits: Float[Array, "*axes key"]) -> Float[Array, "*axes key"]:
        return _softmax_over_keys(self.own_gradients, logits)

    def materialise(self, hidden: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
        return _as_shaped(in_memory(hidden.T)).T  # The second holds for the gradient.


# These unroll to many operations. Under `jit`, layers of one shape share the tracing of them.
@partial(jax.jit, static_argnums=(0, 1))
def _einsum(spec: str, own_gradients: bool, left: Array, right: Array) -> Array:
    axes = spec.replace("->", ",").split(",")
    laid = tuple(map(_laid_out, axes))
    left = _moved(left, axes[0], laid[0])
    right = _moved(right, axes[1], laid[1])
    contract = _contract if own_gradients else _contract.fun
    return _moved(contract(laid, left, right), laid[2], axes[2])


@partial(jax.jit, static_argnums=0)
def _softmax_over_keys(own_gradients: bool, logits: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    softmax = _softmax if own_gradients else _softmax.fun
    return _moved(softmax(_moved(logits, "bhqk", "hqkb")), "hqkb", "bhqk")


@partial(jax.jit, static_argnums=(0, 3))
def _rms_norm_over_width(own_gradients: bool, hidden: Array, gain: Array, epsilon: float) -> Array:
    rms_norm = _rms_norm if own_gradients else _rms_norm.fun
    return rms_norm(hidden.T, gain, epsilon).T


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
    operands = [(in_memory(left), axes[0]), (in_memory(right), axes[1])]
    result = axes[2]
    summed = "".join(axis for axis in axes[0] if axis not in axes[2])
    if not summed:
        return jnp.multiply(*(_moved(array, own, result) for array, own in operands))
    if not set(axes[0]) & set(axes[1]) & set(result):
        return in_memory(_matrix_product(operands, summed, result))
    # XLA does not vectorise a sum over a leading axis, but does so when its terms are spelt out.
    factors = (_slices(array, own, summed, result) for array, own in operands)
    return in_memory(reduce(jnp.add, map(jnp.multiply, *factors)))


def _slices(array: Array, axes: str, along: str, order: str) -> list[Array]:
    if not along:
        return [_moved(array, axes, order)]
    rows = jnp.unstack(array, axis=axes.index(along[0]))
    rest = axes.replace(along[0], "")
    return [one for row in rows for one in _slices(row, rest, along[1:], order)]


def _contract_backward(axes: tuple[str, ...], operands: tuple, cotangent: Array) -> tuple:
    (left, right) = operands
    (of_left, of_right, of_result) = axes
    return (
        _contract((of_result, of_right, of_left), cotangent, right),
        _contract((of_left, of_result, of_right), left, cotangent),
    )


def _contract_forward(axes: tuple[str, ...], left: Array, right: Array) -> tuple:
    return _contract(axes, left, right), (in_memory(left), in_memory(right))


_contract.defvjp(_contract_forward, _contract_backward)


def _matrix_product(operands: list[tuple[Array, str]], summed: str, result: str) -> Array:
    """Contract as two plain matrices, which XLA multiplies in place, transposed or not."""
    matrices = []
    sums = []
    shape: list[int] = []
    for array, own in sorted(operands, key=lambda operand: result[0] not in operand[1]):
        is_summed_first = own.startswith(summed)
        cut = len(summed) if is_summed_first else len(own) - len(summed)
        matrices.append(jax.lax.collapse(jax.lax.collapse(array, cut), 0, cut))
        sums.append([0 if is_summed_first else 1])
        shape += array.shape[cut:] if is_summed_first else array.shape[:cut]
    return jnp.tensordot(matrices[0], matrices[1], sums).reshape(shape)


def _over_keys(combine: Callable, array: Float[Array, "head query key batch"]) -> Array:
    return in_memory(reduce(combine, jnp.unstack(array, axis=2)))[:, :, None]


@jax.custom_vjp
def _softmax(logits: Float[Array, "head query key batch"]) -> Float[Array, "head query key batch"]:
    logits = in_memory(logits)
    weights = in_memory(jnp.exp(logits - _over_keys(jnp.maximum, logits)))
    return in_memory(weights / _over_keys(jnp.add, weights))


def _softmax_backward(pattern: Array, cotangent: Array) -> tuple[Array]:
    return (pattern * (cotangent - _over_keys(jnp.add, pattern * cotangent)),)


_softmax.defvjp(lambda logits: (_softmax(logits),) * 2, _softmax_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rms_norm(hidden: Float[Array, "width position batch"], gain: Array, epsilon: float) -> Array:
    return _rms_norm_forward(hidden, gain, epsilon)[0]


def _rms_norm_forward(hidden: Array, gain: Array, epsilon: float) -> tuple[Array, tuple]:
    hidden = in_memory(hidden)
    mean_square = _contract.fun(("wkb", "wkb", "kb"), hidden, hidden) / len(gain)
    factor = in_memory(jax.lax.rsqrt(mean_square + epsilon))
    return in_memory(hidden * factor[None] * gain[:, None, None]), (hidden, gain, factor)


def _rms_norm_backward(_: float, kept: tuple, cotangent: Array) -> tuple:
    (hidden, gain, factor) = kept
    cotangent = in_memory(cotangent)
    products = in_memory(cotangent * hidden).reshape(len(gain), -1)
    inward = in_memory((gain @ products).reshape(factor.shape) * factor**3 / len(gain))
    of_hidden = cotangent * factor[None] * gain[:, None, None] - hidden * inward[None]
    return of_hidden, products @ factor.ravel()


_rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)
