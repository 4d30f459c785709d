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

from jaxattn.model.kernels import Kernels

_LEAST_BATCH = 16
_MOST_UNROLLED = 64
_MOST_TOKENS = 128  # Past this, a gather beats a product with one-hot vectors.


@dataclass(frozen=True)
class BatchLast(Kernels):
    """`own_gradients` are faster than JAX's, but rule out forward-mode differentiation."""

    own_gradients: bool = False

    def suited_to(self, batch: int, length: int) -> Kernels:
        pays = batch >= _LEAST_BATCH and length <= _MOST_UNROLLED and self.precision == "float32"
        return self if pays else Kernels(self.precision)

    def product(self, spec: str, left: Array, right: Array) -> Array:
        axes = spec.replace("->", ",").split(",")
        laid = tuple(map(_laid_out, axes))
        left, right = _moved(left, axes[0], laid[0]), _moved(right, axes[1], laid[1])
        contract = _contract if self.own_gradients else _contract.fun
        return _moved(contract(laid, left, right), laid[2], axes[2])

    def embedded(
        self, table: Float[Array, "token width"], parts: Int[Array, "batch length part"]
    ) -> Float[Array, "batch length width"]:
        if len(table) > _MOST_TOKENS:
            return super().embedded(table, parts)
        each = [jax.nn.one_hot(part, len(table), axis=0) for part in in_memory(parts.T)]
        return self.product("tkb,tw->bkw", reduce(jnp.add, each), table)

    def normalised(
        self, hidden: Float[Array, "batch length width"], gain: Float[Array, " width"], floor: float
    ) -> Float[Array, "batch length width"]:
        mean_square = self.product("bkw,bkw->bk", hidden, hidden) / len(gain)
        unit = self.product("bkw,bk->bkw", hidden, jax.lax.rsqrt(mean_square + floor))
        return self.product("bkw,w->bkw", unit, gain)

    def softmax(
        self, logits: Float[Array, "batch head query key"]
    ) -> Float[Array, "batch head query key"]:
        softmax = _softmax if self.own_gradients else _softmax.fun
        return _moved(softmax(_moved(logits, "bhqk", "hqkb")), "hqkb", "bhqk")

    def kept(
        self, hidden: Float[Array, "batch length width"]
    ) -> Float[Array, "batch length width"]:
        return _as_shaped(in_memory(hidden.T)).T  # The second holds for the gradient.


def in_memory(array: Array) -> Array:
    """Stored as it is shaped. XLA would otherwise recompute it, or reorder it, for each reader."""
    return jax.lax.optimization_barrier(_as_shaped(array))


def _as_shaped(array: Array) -> Array:
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))


def _laid_out(axes: str) -> str:
    """Features, then positions, then the batch."""
    return "".join(sorted(axes, key="qkb".find))


def _moved(array: Array, axes: str, order: str) -> Array:
    """With its axes in `order`. Those that it lacks get the size 1."""
    array = array.transpose([axes.index(axis) for axis in order if axis in axes])
    return jnp.expand_dims(array, [at for at, axis in enumerate(order) if axis not in axes])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _contract(axes: tuple[str, ...], left: Array, right: Array) -> Array:
    """An einsum of the first two `axes` into the third. Each axis is in two of them at least."""
    operands = [(in_memory(left), axes[0]), (in_memory(right), axes[1])]
    result, summed = axes[2], "".join(axis for axis in axes[0] if axis not in axes[2])
    if not summed:
        return jnp.multiply(*(_moved(array, own, result) for array, own in operands))
    if not set(axes[0]) & set(axes[1]) & set(result):
        return in_memory(_matrix_product(operands, summed, result))
    if "b" in summed:
        terms = in_memory(operands[0][0] * operands[1][0]).reshape(len(left), -1)
        return in_memory(terms @ jnp.ones(terms.shape[1], terms.dtype))
    # XLA does not vectorise a sum over a leading axis, but does so when its terms are spelt out.
    factors = (_slices(array, own, summed, result) for array, own in operands)
    return in_memory(reduce(jnp.add, map(jnp.multiply, *factors)))


def _slices(array: Array, axes: str, along: str, order: str) -> list[Array]:
    if not along:
        return [_moved(array, axes, order)]
    rows, rest = jnp.unstack(array, axis=axes.index(along[0])), axes.replace(along[0], "")
    return [one for row in rows for one in _slices(row, rest, along[1:], order)]


def _contract_backward(axes: tuple[str, ...], operands: tuple, cotangent: Array) -> tuple:
    (left, right), (of_left, of_right, of_result) = operands, axes
    return (
        _contract((of_result, of_right, of_left), cotangent, right),
        _contract((of_left, of_result, of_right), left, cotangent),
    )


def _contract_forward(axes: tuple[str, ...], left: Array, right: Array) -> tuple:
    return _contract(axes, left, right), (in_memory(left), in_memory(right))


_contract.defvjp(_contract_forward, _contract_backward)


def _matrix_product(operands: list[tuple[Array, str]], summed: str, result: str) -> Array:
    """Of plain matrices, which XLA multiplies where they lie, however they are turned."""
    matrices, sums = [], []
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
