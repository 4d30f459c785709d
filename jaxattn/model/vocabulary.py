"""A shortcut for attention on bare embeddings: project each token once, and not each position."""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.layers import Dense

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class BareTokens(NamedTuple):
    """Hidden vectors that are sums of rows of `table`. Projections must have no bias."""

    parts: Int[Array, "batch length part"]
    table: Float[Array, "token width"]

    def projected(self, dense: Dense, first: int = 0) -> Float[Array, "batch position out"]:
        by_token = dense(self.table[None])[0]
        parts = jnp.unstack(self.parts[:, first:], axis=2)
        return reduce(jnp.add, [by_token.at[part].get(**_UNCHECKED) for part in parts])

    def mixed(
        self, dense: Dense, pattern: Float[Array, "batch head query key"]
    ) -> Float[Array, "batch query head feature"]:
        """The heads' outputs, from the attention that falls on each token."""

        def by_token(parts: Array, weights: Array) -> Float[Array, "token head query"]:
            totals = jnp.zeros((len(self.table), *weights.shape[:2]))
            return totals.at[parts].add(jnp.moveaxis(weights, -1, 0)[:, None], **_UNCHECKED)

        values = dense(self.table[None]).reshape(len(self.table), pattern.shape[1], -1)
        return jnp.einsum("bthq,thf->bqhf", jax.vmap(by_token)(self.parts, pattern), values)
