"""Learned key offsets, chosen by a label of each query-key pair. After Chen et al. (2510.04130).

    logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

RPE and IPE differ only in the label, and LBPE learns it.
"""

from abc import abstractmethod
from collections.abc import Callable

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
    """The base of the encodings that add a learned row of a table R to each key.

    The row is chosen by a label of the query's position i and the key's position j:

        logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

    Each layer and head has its own R. After Chen et al. (arXiv 2510.04130).

    Attributes:
        init_std: The standard deviation of the table of key offsets at initialisation.
    """

    init_std: Traced[NonNegativeFloat] = 1.0

    @abstractmethod
    def label_weights(
        self, params: dict[str, Array], pairs: Pairs, geometry: Geometry
    ) -> Float[Array, "#batch query key label"]:
        """Compute how much of each row of the table is added to the key of each pair.

        Args:
            params: One layer's parameters from `init_bias`.
            pairs: The positions of the queries and the keys, and the examples' scales.
            geometry: The sizes of the model and its task.

        Returns:
            A weight for each pair and row. The weights are one-hot under RPE and IPE, and a softmax
            under LBPE.
        """

    def _init_table(self, key: PRNGKeyArray, rows: int, geometry: Geometry) -> dict[str, Array]:
        shape = rows, geometry.heads, geometry.query_key_width
        return {"table": self.init_std * jax.random.normal(key, shape)}


def _logits_by_label(
    params: dict[str, Array], queries: Float[Array, "batch query head feature"]
) -> Float[Array, "batch head query label"]:
    """Compute what each row of the table would add to each query's logit."""
    return jnp.einsum("bqhf,lhf->bhql", queries, params["table"]) * queries.shape[-1] ** -0.5


class _ByRelation(LabelledEncoding):
    """An encoding whose labels are given by a fixed `Relation`."""

    @abstractmethod
    def relation(self, geometry: Geometry) -> Relation:
        """Return the function that labels each pair of positions.

        Args:
            geometry: The sizes of the model and its task, with the task's own relation.

        Returns:
            The relation. Its `count` is the number of rows in the table.
        """

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        return self._init_table(key, self.relation(geometry).count, geometry)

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
        relation = self.relation(geometry)
        if relation.causal and not geometry.causal:
            raise InputError(
                f"{self.name}'s relation has no label for keys that follow their query, which "
                "model.causal=false needs. Make it a Relation(..., causal=False), or choose rpe."
            )
        labels = relation(pairs)[:, None]
        # A label out of range gives NaN, never a neighbour's row.
        return jnp.take_along_axis(_logits_by_label(params, queries), labels, axis=-1, mode="fill")


class RPE(_ByRelation):
    """Relative position embeddings: a learned offset to the key for each distance.

    For the query at position i and the key at position j, the distance is D = i - j, and

        logit = q_i . (k_j + R[D]) / sqrt(query_key_width)

    Each layer and head has its own table R. In an encoder, later keys have rows of their own.
    After Chen et al. (arXiv 2510.04130).

    Attributes:
        max_length: The number of distances in the table; a longer input is an error. If it is not
            set, the table covers the longest training or evaluation example.
        scale_hint: A small number K that makes distances count in units of the example's scale n.
            The offset for distance D is then row `K * (D // n) + min(D % n, K - 1)` of the table.
    """

    name = "rpe"
    max_length: PositiveInt | None = None
    scale_hint: PositiveInt | None = None

    def relation(self, geometry: Geometry) -> Relation:
        rows = self.max_length or geometry.longest
        hint = self.scale_hint or 1

        def distance(query: Array, key: Array) -> Array:
            require_rows(rows, key.size)
            return query - key

        def in_scales(query: Array, key: Array, scale: Array) -> Array:
            whole, rest = jnp.divmod(distance(query, key), scale)
            return hint * whole + jnp.minimum(rest, hint - 1)

        label: Callable[..., Array] = in_scales if self.scale_hint else distance
        earlier = Relation(label, hint * rows)
        if geometry.causal:
            return earlier

        def either_way(query: Array, key: Array, *scale: Array) -> Array:
            return label(abs(query - key), 0 * key, *scale) + earlier.count * (key > query)

        hinted = (lambda i, j, scale: either_way(i, j, scale)) if self.scale_hint else either_way
        return Relation(hinted, 2 * earlier.count, causal=False)


class IPE(_ByRelation):
    """Ideal position embeddings: a learned offset to the key for each label of the task's relation.

    For the query at position i and the key at position j, with `label` from `Task.relation`:

        logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

    Each layer and head has its own table R. To train with other labels, subclass this and override
    `relation`. After Chen et al. (arXiv 2510.04130).
    """

    name = "ipe"

    def relation(self, geometry: Geometry) -> Relation:
        if geometry.relation is None:
            raise InputError(
                "model.position: ipe needs a positional relation function and this task has none. "
                "Define `relation` on the task, or choose another encoding."
            )
        return geometry.relation


class LBPE(LabelledEncoding):
    """Learned labels: a small network of the two positions mixes the offsets to the key.

    For the query at position i and the key at position j, a network with one hidden ReLU layer
    reads 1 / (1 + i), 1 / (1 + j) and 1 / (1 + i - j). Its softmax p weighs the rows of a table R:

        logit = q_i . (k_j + sum over l of p_l(i, j) R[l]) / sqrt(query_key_width)

    The third input hands the network the distance, which it would otherwise have to learn. It never
    sees the input's length, which would be a hint of the scale. After Chen et al. (arXiv
    2510.04130).

    Attributes:
        labels: The number of learned key offsets that the network mixes.
        hidden_width: The number of hidden units in the network that reads the positions.
    """

    name = "lbpe"
    labels: PositiveInt = 4
    hidden_width: PositiveInt = 32

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        keys = jax.random.split(key, 3)
        hidden = self.hidden_width
        return self._init_table(keys[0], self.labels, geometry) | {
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
        return jnp.einsum("bhql,qkl->bhqk", _logits_by_label(params, queries), weights)
