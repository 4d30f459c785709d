"""Kernels for a small model on a CPU, which have two tricks.

The first is to lay arrays out with the batch last, as `batch_last` explains.

The second is a shortcut for one query that attends to bare embeddings: project each token, and not
each position. It recognises its arrays by identity. A norm, a bias, an edit or anything else
between two operations makes a new array, which takes the plain formula. So no setting has to rule
the shortcut out.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.kernels import batch_last
from jaxattn.model.kernels.plain import Kernels

# Outside these, it does not pay to put the batch last.
_LEAST_BATCH = 16
_MOST_POSITIONS = 64
_MOST_TOKENS = 128  # Past this, a gather beats a product with one-hot vectors.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """They remember the arrays of a pass, so each pass takes its own copy from `for_pass`.

    Attributes:
        own_gradients: Whether to use the gradients of `batch_last`. They are faster than JAX's,
            but rule out forward-mode differentiation.
        is_batch_last: Whether to compute with the batch last. `for_pass` decides that.
    """

    own_gradients: bool = False
    is_batch_last: bool = False
    # The arrays that are sums of a table's rows: by id, the array, its table and its tokens.
    _lookups: dict[int, tuple[Array, Array, Array]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _read_by_one_query: set[int] = field(default_factory=set, init=False, repr=False, compare=False)

    def for_gradients(self) -> Kernels:
        return CpuKernels(self.precision, own_gradients=True)

    def for_pass(self, batch: int, length: int) -> Kernels:
        if batch >= _LEAST_BATCH and length <= _MOST_POSITIONS and self.precision != "bfloat16":
            return CpuKernels(own_gradients=self.own_gradients, is_batch_last=True)
        return CpuKernels(self.precision)

    def einsum(self, spec: str, left: Array, right: Array) -> Array:
        if self.is_batch_last:
            return batch_last.einsum(spec, left, right, self.own_gradients)
        return super().einsum(spec, left, right)

    def reshape_features(
        self, array: Float[Array, "batch position ..."], features: tuple[int, ...]
    ) -> Float[Array, "batch position ..."]:
        if self.is_batch_last:
            return batch_last.reshape_features(array, features)
        return super().reshape_features(array, features)

    def rms_norm(
        self, hidden: Float[Array, "*axes width"], gain: Float[Array, " width"], epsilon: float
    ) -> Float[Array, "*axes width"]:
        if self.is_batch_last:
            return batch_last.rms_norm(hidden, gain, epsilon, self.own_gradients)
        return super().rms_norm(hidden, gain, epsilon)

    def softmax(self, logits: Float[Array, "*axes key"]) -> Float[Array, "*axes key"]:
        if self.is_batch_last:
            return batch_last.softmax(logits, self.own_gradients)
        return super().softmax(logits)

    def embed(
        self, table: Float[Array, "token width"], parts: Int[Array, "batch length part"]
    ) -> Float[Array, "batch length width"]:
        if self.is_batch_last and len(table) <= _MOST_TOKENS:
            by_part = batch_last.in_memory(parts.T)
            one_hots = [jax.nn.one_hot(tokens, len(table), axis=0) for tokens in by_part]
            embedded = self.einsum("tkb,tw->bkw", reduce(jnp.add, one_hots), table)
        else:
            embedded = super().embed(table, parts)
        self._remember(embedded, table, parts)
        return embedded

    def materialise(self, hidden: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
        if not self.is_batch_last:
            return hidden
        stored = batch_last.materialise(hidden)
        if id(hidden) in self._lookups:
            _, table, parts = self._lookups[id(hidden)]
            self._remember(stored, table, parts)
        return stored

    def project(self, hidden: Array, weights: Array, last: int | None = None) -> Array:
        """Project the table of tokens, if one query reads bare embeddings, and look rows up."""
        if last == 1 and id(hidden) in self._lookups:
            self._read_by_one_query.add(id(hidden))
        if id(hidden) not in self._read_by_one_query:
            return super().project(hidden, weights, last)

        _, table, parts = self._lookups[id(hidden)]
        table = super().project(table[None], weights)[0]
        parts = parts[:, -(last or 0) :]
        rows = [table.reshape(len(table), -1).at[tokens].get(**_UNCHECKED) for tokens in parts.T]
        projected = reduce(jnp.add, rows).swapaxes(0, 1)
        projected = projected.reshape(*parts.shape[:2], *table.shape[1:])
        self._remember(projected, table, parts)
        return projected

    def attend(self, pattern: Array, values: Array) -> Array:
        """Add up the attention that falls on each token, and weigh the tokens' values by it."""
        if id(values) not in self._lookups:
            return super().attend(pattern, values)

        _, table, parts = self._lookups[id(values)]
        batch, heads, queries, _ = pattern.shape
        cells = parts.T * batch + jnp.arange(batch)[None, None]
        totals = jnp.zeros((len(table) * batch, heads, queries))
        totals = totals.at[cells].add(pattern.transpose(3, 0, 1, 2)[None], **_UNCHECKED)
        return jnp.einsum("tbhq,thf->bqhf", totals.reshape(-1, batch, heads, queries), table)

    def _remember(self, array: Array, table: Array, parts: Array) -> None:
        self._lookups[id(array)] = array, table, parts  # Holding the array keeps its id its own.
