"""Learned key offsets, chosen by a label of each query-key pair. After Chen et al. (2510.04130).

    logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

RPE and IPE differ only in the label, and LBPE learns it.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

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

    The row is chosen by a fixed `Relation` of the query's position i and the key's position j:

        logit = q_i . (k_j + R[label(i, j)]) / sqrt(query_key_width)

    Each layer and head has its own R. After Chen et al. (arXiv 2510.04130).

    Attributes:
        init_std: The standard deviation of the table of key offsets at initialisation.
    """

    init_std: Traced[NonNegativeFloat] = 1.0

    @abstractmethod
    def relation(self, geometry: Geometry) -> Relation:
        """Return the function that labels each pair of positions.

        Args:
            geometry: The sizes of the model and its task, with the task's own relation.

        Returns:
            The relation. Its `count` is the number of rows in the table.
        """

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        rows = self.relation(geometry).count
        return {"table": _init_table(key, rows, self.init_std, geometry)}

    def label_weights(
        self, params: dict[str, Array], pairs: Pairs, geometry: Geometry
    ) -> Float[Array, "#batch query key label"]:
        """Compute how much of each row of the table is added to the key of each pair.

        Args:
            params: One layer's parameters from `init_bias`.
            pairs: The positions of the queries and the keys, and the examples' scales.
            geometry: The sizes of the model and its task.

        Returns:
            A one-hot vector over the rows, for each pair.
        """
        relation = self.relation(geometry)
        return jax.nn.one_hot(relation(pairs), len(params["table"]))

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


class RPE(LabelledEncoding):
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
        count = hint * rows
        if geometry.causal:
            return Relation(label, count)

        def either_way(query: Array, key: Array, *scale: Array) -> Array:
            return label(abs(query - key), 0 * key, *scale) + count * (key > query)

        def either_way_in_scales(query: Array, key: Array, scale: Array) -> Array:
            return either_way(query, key, scale)  # A relation gets the scale only if it names it.

        if self.scale_hint:
            return Relation(either_way_in_scales, 2 * count, causal=False)
        return Relation(either_way, 2 * count, causal=False)


class IPE(LabelledEncoding):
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


class LBPE(Encoding):
    """Learned labels: a small network of the two positions mixes the offsets to the key.

    For the query at position i and the key at position j, a network with one hidden ReLU layer
    reads 1 / (1 + i), 1 / (1 + j) and 1 / (1 + i - j). Its softmax p weighs the rows of a table R:

        logit = q_i . (k_j + sum over l of p_l(i, j) R[l]) / sqrt(query_key_width)

    The third input hands the network the distance, which it would otherwise have to learn. After
    Chen et al. (arXiv 2510.04130).

    Attributes:
        init_std: The standard deviation of the table of key offsets at initialisation.
        labels: The number of learned key offsets that the network mixes.
        hidden_width: The number of hidden units in the network that reads the positions.
        reads_scale: Whether the network also reads i, j and i - j in units of the example's scale.
            That is our addition to the paper's encoding.
    """

    name = "lbpe"
    init_std: Traced[NonNegativeFloat] = 1.0
    labels: PositiveInt = 4
    hidden_width: PositiveInt = 32
    reads_scale: bool = False

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        table_key, hidden_key, output_key = jax.random.split(key, 3)
        width = self.hidden_width
        inputs = 7 if self.reads_scale else 4  # The fourth is a constant, for the bias.
        return {
            "table": _init_table(table_key, self.labels, self.init_std, geometry),
            "hidden": jax.random.normal(hidden_key, (inputs, width)),
            "output": jax.random.normal(output_key, (width, self.labels)) * width**-0.5,
        }

    def label_weights(
        self, params: dict[str, Array], pairs: Pairs, geometry: Geometry
    ) -> Float[Array, "#batch query key label"]:
        """Compute how much of each row of the table is added to the key of each pair.

        Args:
            params: One layer's parameters from `init_bias`.
            pairs: The positions of the queries and the keys.
            geometry: The sizes of the model and its task.

        Returns:
            The network's softmax over the rows, for each pair.
        """
        distances = abs(pairs.query - pairs.key)
        inputs = jnp.broadcast_arrays(pairs.query, pairs.key, distances, 0)
        features = 1 / (1 + jnp.stack(inputs, axis=-1))
        if self.reads_scale:
            if pairs.scale is None:
                raise InputError("lbpe's reads_scale needs a task whose examples have a scale.")
            in_scales = jnp.stack(inputs[:3], axis=-1) / pairs.scale[..., None]
            features = jnp.broadcast_to(features, (*in_scales.shape[:-1], 4))
            features = jnp.concatenate([features, in_scales], axis=-1)
        hidden = jax.nn.relu(features @ params["hidden"])
        return jax.nn.softmax(hidden @ params["output"])

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "batch head query key"]:
        weights = self.label_weights(params, pairs, geometry)
        by_label = _logits_by_label(params, queries)
        if self.reads_scale:
            return jnp.einsum("bhql,bqkl->bhqk", by_label, weights)
        return jnp.einsum("bhql,qkl->bhqk", by_label, weights[0])


def _init_table(
    key: PRNGKeyArray, rows: int, std: Any, geometry: Geometry
) -> Float[Array, "label head feature"]:
    shape = (rows, geometry.heads, geometry.query_key_width)
    return std * jax.random.normal(key, shape)


def _logits_by_label(
    params: dict[str, Array], queries: Float[Array, "batch query head feature"]
) -> Float[Array, "batch head query label"]:
    """Compute what each row of the table would add to each query's logit."""
    products = jnp.einsum("bqhf,lhf->bhql", queries, params["table"])
    return products * queries.shape[-1] ** -0.5
