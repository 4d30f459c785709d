"""Learned key offsets, chosen by a label of each query-key pair. After Chen et al. (2510.04130).

    logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

RPE and IPE differ only in the label, and LBPE learns it.
"""

from abc import abstractmethod

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import NonNegativeFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.positions.absolute import require_rows
from jaxattn.positions.contract import Encoding, Geometry
from jaxattn.positions.relations import Pairs, Relation
from jaxattn.settings import Traced


class LabelledEncoding(Encoding):
    """`init_std` is the standard deviation of the table R at initialisation."""

    init_std: Traced[NonNegativeFloat] = 1.0

    @abstractmethod
    def label_weights(
        self, params: dict[str, Array], pairs: Pairs, geometry: Geometry
    ) -> Float[Array, "#batch query key label"]:
        """How much of each row of R each pair gets."""

    def _table(self, key: PRNGKeyArray, rows: int, geometry: Geometry) -> dict[str, Array]:
        shape = rows, geometry.heads, geometry.query_key_width
        return {"table": self.init_std * jax.random.normal(key, shape)}


def _by_label(
    params: dict[str, Array], queries: Float[Array, "batch query head feature"]
) -> Float[Array, "batch head query label"]:
    return jnp.einsum("bqhf,lhf->bhql", queries, params["table"]) * queries.shape[-1] ** -0.5


class _ByRelation(LabelledEncoding):
    @abstractmethod
    def relation(self, geometry: Geometry) -> Relation: ...

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        return self._table(key, self.relation(geometry).count, geometry)

    def label_weights(
        self, params: dict[str, Array], pairs: Pairs, geometry: Geometry
    ) -> Float[Array, "#batch query key label"]:
        return jax.nn.one_hot(self.relation(geometry)(pairs), len(params["table"]))

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "batch head query key"]:
        labels = self.relation(geometry)(pairs)[:, None]
        # A label out of range gives NaN, never a neighbour's row.
        return jnp.take_along_axis(_by_label(params, queries), labels, axis=-1, mode="fill")


class RPE(_ByRelation):
    """Relative position embeddings: the label is the distance D = i - j.

    Attributes:
        max_length: Distances in the table. By default, the length of the task's longest example.
        scale_hint: A small K. At scale n, the label is then `K (D // n) + min(D % n, K - 1)`.
    """

    name = "rpe"
    max_length: PositiveInt | None = None
    scale_hint: PositiveInt | None = None

    def relation(self, geometry: Geometry) -> Relation:
        rows, hint = self.max_length or geometry.longest, self.scale_hint or 1

        def distance(query: Array, key: Array) -> Array:
            require_rows(rows, key.size)
            return query - key

        def in_scales(query: Array, key: Array, scale: Array) -> Array:
            whole, rest = jnp.divmod(distance(query, key), scale)
            return hint * whole + jnp.minimum(rest, hint - 1)

        return Relation(in_scales if self.scale_hint else distance, hint * rows)


class IPE(_ByRelation):
    """Ideal position embeddings: the label is the task's `relation`. Override it to try another."""

    name = "ipe"

    def relation(self, geometry: Geometry) -> Relation:
        if geometry.relation is None:
            raise InputError(
                "model.position: ipe needs a positional relation function and this task has none. "
                "Define `relation` on the task, or choose another encoding."
            )
        return geometry.relation


class LBPE(LabelledEncoding):
    """Learned labels: a small ReLU network of the positions mixes R's rows by its softmax.

    It reads 1 / (1 + i), 1 / (1 + j) and 1 / (1 + i - j). The third hands it the offset, which it
    would otherwise have to learn. It never sees the length, which would be a scale hint.
    """

    name = "lbpe"
    labels: PositiveInt = 4
    hidden_width: PositiveInt = 32

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        keys, hidden = jax.random.split(key, 3), self.hidden_width
        return self._table(keys[0], self.labels, geometry) | {
            "hidden": jax.random.normal(keys[1], (4, hidden)),  # The last row is the bias.
            "output": jax.random.normal(keys[2], (hidden, self.labels)) * hidden**-0.5,
        }

    def label_weights(
        self, params: dict[str, Array], pairs: Pairs, geometry: Geometry
    ) -> Float[Array, "1 query key label"]:
        places = jnp.broadcast_arrays(pairs.query, pairs.key, abs(pairs.query - pairs.key), 0)
        features = 1 / (1 + jnp.stack(places, axis=-1))
        return jax.nn.softmax(jax.nn.relu(features @ params["hidden"]) @ params["output"])

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "batch head query key"]:
        weights = self.label_weights(params, pairs, geometry)[0]
        return jnp.einsum("bhql,qkl->bhqk", _by_label(params, queries), weights)
