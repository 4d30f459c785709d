"""A shortcut for attention on bare embeddings: project each token once, and not each position."""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.layers import Dense

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class BareTokens(NamedTuple):
    """Hidden vectors that are sums of rows of `table`. Projections must have no bias.

    Tokens are visited with the batch innermost, which is how `BatchLast` holds what surrounds them.
    """

    parts: Int[Array, "batch length part"]
    table: Float[Array, "token width"]

    def projected(self, dense: Dense, first: int = 0) -> Float[Array, "batch position out"]:
        by_token = dense(self.table[None])[0]
        rows = [by_token.at[part].get(**_UNCHECKED) for part in self.parts.T[:, first:]]
        return reduce(jnp.add, rows).swapaxes(0, 1)

    def mixed(
        self, dense: Dense, pattern: Float[Array, "batch head query key"]
    ) -> Float[Array, "batch query head feature"]:
        """The heads' outputs, from the attention that falls on each token."""
        batch, heads, queries, _ = pattern.shape
        cells = self.parts.T * batch + jnp.arange(batch)[None, None]
        weights = pattern.transpose(3, 0, 1, 2)[None]
        totals = jnp.zeros((len(self.table) * batch, heads, queries))
        totals = totals.at[cells].add(weights, **_UNCHECKED).reshape(-1, batch, heads, queries)
        values = dense(self.table[None]).reshape(len(self.table), heads, -1)
        return jnp.einsum("tbhq,thf->bqhf", totals, values)
