"""A shortcut for one query that attends to bare embeddings: project each token, not each position.

The shortcut recognises its arrays by identity. A norm, a bias, an edit or anything else between two
operations makes a new array, which takes the plain formula. So no setting has to rule it out.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxattn.model.kernels.plain import Kernels

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@dataclass(frozen=True)
class ByToken(Kernels):
    """Kernels for one pass. They visit tokens with the batch innermost, as `BatchLast` does."""

    # The arrays that are sums of a table's rows: by id, the array, its table and its tokens.
    _lookups: dict[int, tuple[Array, Array, Array]] = field(default_factory=dict)
    _read_by_one_query: set[int] = field(default_factory=set)

    def embed(self, table: Array, parts: Array) -> Array:
        return self._remember(super().embed(table, parts), table, parts)

    def materialise(self, hidden: Array) -> Array:
        stored = super().materialise(hidden)
        known = self._lookups.get(id(hidden))
        return self._remember(stored, *known[1:]) if known else stored

    def project(self, hidden: Array, weights: Array, last: int | None = None) -> Array:
        if last == 1 and id(hidden) in self._lookups:
            self._read_by_one_query.add(id(hidden))
        if id(hidden) not in self._read_by_one_query:
            return super().project(hidden, weights, last)
        _, table, parts = self._lookups[id(hidden)]
        table = super().project(table[None], weights)[0]
        parts = parts[:, -(last or 0) :]
        rows = [table.reshape(len(table), -1).at[part].get(**_UNCHECKED) for part in parts.T]
        projected = reduce(jnp.add, rows).swapaxes(0, 1).reshape(*parts.shape[:2], *table.shape[1:])
        return self._remember(projected, table, parts)

    def attend(self, pattern: Array, values: Array) -> Array:
        """Add up the attention that falls on each token, and weigh the tokens' values by it."""
        if id(values) not in self._lookups:
            return super().attend(pattern, values)
        (_, table, parts) = self._lookups[id(values)]
        (batch, heads, queries, _) = pattern.shape
        cells = parts.T * batch + jnp.arange(batch)[None, None]
        totals = jnp.zeros((len(table) * batch, heads, queries))
        totals = totals.at[cells].add(pattern.transpose(3, 0, 1, 2)[None], **_UNCHECKED)
        return jnp.einsum("tbhq,thf->bqhf", totals.reshape(-1, batch, heads, queries), table)

    def _remember(self, array: Array, table: Array, parts: Array) -> Array:
        self._lookups[id(array)] = array, table, parts  # Holding the array keeps its id its own.
        return array
