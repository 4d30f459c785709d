"""The few operations in which the transformer spends its time, as their plain formulas."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class Kernels:
    """Products round their operands to `precision`. Their sums, and all else, stay float32."""

    precision: str = "float32"

    def suited_to(self, batch: int, length: int) -> "Kernels":
        """These, or others where they are faster on such an input."""
        return self

    def product(self, spec: str, left: Array, right: Array) -> Array:
        """An einsum, in which `b` is the batch, and `q` and `k` are positions."""
        if self.precision == "float32":
            return jnp.einsum(spec, left, right)
        left, right = left.astype(self.precision), right.astype(self.precision)
        return jnp.einsum(spec, left, right, preferred_element_type=jnp.float32)

    def embedded(
        self, table: Float[Array, "token width"], parts: Int[Array, "batch length part"]
    ) -> Float[Array, "batch length width"]:
        return jnp.take(table, parts, axis=0).sum(axis=2)

    def normalised(
        self, hidden: Float[Array, "batch length width"], gain: Float[Array, " width"], floor: float
    ) -> Float[Array, "batch length width"]:
        mean_square = jnp.square(hidden).mean(axis=-1, keepdims=True)
        return hidden * (jax.lax.rsqrt(mean_square + floor) * gain[None, None])

    def softmax(
        self, logits: Float[Array, "batch head query key"]
    ) -> Float[Array, "batch head query key"]:
        return jax.nn.softmax(logits)

    def kept(
        self, hidden: Float[Array, "batch length width"]
    ) -> Float[Array, "batch length width"]:
        """Marks a value that is read several times."""
        return hidden
