"""An embedding whose gradient is a matrix product, for training on an accelerator.

A gather's gradient is a scatter, which a GPU can only make deterministic by sorting.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.kernels.plain import Kernels

_MOST_TOKENS = 4096  # Past this, the product costs about as much as a whole layer.


@dataclass(frozen=True)
class OneHotEmbedding(Kernels):
    def embed(
        self, table: Float[Array, "token width"], parts: Int[Array, "batch length part"]
    ) -> Float[Array, "batch length width"]:
        if len(table) > _MOST_TOKENS:
            return super().embed(table, parts)
        counts = jax.nn.one_hot(parts, len(table)).sum(axis=2)
        return jnp.dot(counts, table, precision="highest")
