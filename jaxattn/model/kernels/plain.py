"""The few operations in which a transformer spends its time, as their plain formulas."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class Kernels:
    """Products round their operands to `precision`. Their sums, and all else, stay float32."""

    precision: str = "float32"

    def pinned(self) -> AbstractContextManager:
        """Hold the precision of float32 products, which is by default lower on a GPU or a TPU."""
        if self.precision == "tensorfloat32":
            return jax.default_matmul_precision("tensorfloat32")
        return jax.default_matmul_precision("float32")

    def for_pass(self, batch: int, length: int) -> "Kernels":
        """Return the kernels that are fastest for one pass at this batch size and length."""
        return self

    def for_gradients(self) -> "Kernels":
        """Return the kernels that are fastest if only reverse-mode gradients are taken."""
        return self

    def einsum(self, spec: str, left: Array, right: Array) -> Array:
        """In `spec`, `b` is the batch, and `q` and `k` are positions."""
        if self.precision != "bfloat16":
            return jnp.einsum(spec, left, right)
        left = left.astype(self.precision)
        right = right.astype(self.precision)
        return jnp.einsum(spec, left, right, preferred_element_type=jnp.float32)

    def embed(
        self, table: Float[Array, "token width"], parts: Int[Array, "batch length part"]
    ) -> Float[Array, "batch length width"]:
        return jnp.take(table, parts, axis=0).sum(axis=2)

    def project(
        self, hidden: Float[Array, "batch length width"], weights: Array, last: int | None = None
    ) -> Float[Array, "batch position ..."]:
        """Multiply every position, or the `last` few, by weights of shape (width, *features)."""
        hidden = hidden[:, -(last or 0) :]
        flat = self.einsum("bki,io->bko", hidden, jax.lax.collapse(weights, 1))
        return self.reshape_features(flat, weights.shape[1:])

    def reshape_features(
        self, array: Float[Array, "batch position ..."], features: tuple[int, ...]
    ) -> Float[Array, "batch position ..."]:
        return array.reshape(*array.shape[:2], *features)

    def attend(
        self, pattern: Float[Array, "batch head query key"], values: Array
    ) -> Float[Array, "batch query head feature"]:
        return self.einsum("bhqk,bkhf->bqhf", pattern, values)

    def rms_norm(
        self, hidden: Float[Array, "*axes width"], gain: Float[Array, " width"], epsilon: float
    ) -> Float[Array, "*axes width"]:
        mean_square = jnp.square(hidden).mean(axis=-1, keepdims=True)
        return hidden * (jax.lax.rsqrt(mean_square + epsilon) * gain[None, None])

    def softmax(self, logits: Float[Array, "*axes key"]) -> Float[Array, "*axes key"]:
        return jax.nn.softmax(logits)

    def materialise(self, hidden: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
        """Return `hidden` as it is, marked as worth storing because it is read several times."""
        return hidden
