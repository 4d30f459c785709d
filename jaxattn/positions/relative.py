"""Learned key offsets, chosen by a label of each query-key pair. After Chen et al. (2510.04130).

    logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

RPE and IPE differ only in the label.
"""

from abc import abstractmethod

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import NonNegativeFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.positions.absolute import require_rows
from jaxattn.positions.contract import Encoding, Geometry, Pairs, Relation
from jaxattn.settings import Traced


class _Labelled(Encoding):
    init_std: Traced[NonNegativeFloat] = 1.0

    @abstractmethod
    def relation(self, geometry: Geometry) -> Relation: ...

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        shape = (self.relation(geometry).count, geometry.heads, geometry.query_key_width)
        return {"table": self.init_std * jax.random.normal(key, shape)}

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "batch head query key"]:
        relation = self.relation(geometry)
        shape = (len(queries), pairs.query.size, pairs.key.size)
        labels = jnp.broadcast_to(relation.label(*pairs), shape).astype(jnp.int32)
        labels = jnp.where(pairs.key > pairs.query, 0, labels)  # The causal mask hides these.
        labels = jnp.where(labels < 0, relation.count, labels)
        by_label = jnp.einsum("bqhf,lhf->bhql", queries, params["table"])
        # A label out of range gives NaN, never a neighbour's row.
        chosen = jnp.take_along_axis(by_label, labels[:, None], axis=-1, mode="fill")
        return chosen * geometry.query_key_width**-0.5


class RPE(_Labelled):
    """Relative position embeddings: the label is the distance `i - j`.

    Attributes:
        max_length: Distances in the table. By default, the training length.
        init_std: Standard deviation of the table at initialisation.
    """

    name = "rpe"
    max_length: PositiveInt | None = None

    def relation(self, geometry: Geometry) -> Relation:
        rows = self.max_length or geometry.length

        def distance(query: Array, key: Array, scale: Array | None) -> Array:
            require_rows(rows, key.size)
            return query - key

        return Relation(distance, rows)


class IPE(_Labelled):
    """Ideal position embeddings: the label is the task's own `relation`.

    Attributes:
        init_std: Standard deviation of the table at initialisation.
    """

    name = "ipe"

    def relation(self, geometry: Geometry) -> Relation:
        if geometry.relation is None:
            raise InputError(
                "model.position: ipe needs a positional relation function and this task has none. "
                "Define `relation` on the task, or choose another encoding."
            )
        return geometry.relation
