"""The contract that every position encoding keeps."""

from dataclasses import dataclass

from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxattn.positions.relations import Pairs, Relation
from jaxattn.settings import Component


@dataclass(frozen=True)
class Geometry:
    """The static sizes that an encoding may depend on.

    `length` is that of the training examples, whatever the length of the present input.
    `held_out_length` is that of the evaluation examples, which learned tables must cover too.
    """

    width: int
    heads: int
    query_key_width: int
    length: int
    relation: Relation | None = None
    held_out_length: int = 0

    @property
    def longest(self) -> int:
        return max(self.length, self.held_out_length)


class Encoding(Component):
    """How position reaches attention. Override any of the three routes; each defaults to none.

        input = token embedding + embed(position)
        logit = rotate(q, i) . rotate(k, j) / sqrt(query_key_width) + bias(q, i, j)

    The positional and symbolic scores are exact for any encoding whose `rotate` is linear in the
    vectors.
    """

    default_name = "rope"

    def init_embedding(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        """The parameters of `embed`: one set for the model."""
        return {}

    def embed(
        self, params: dict[str, Array], positions: Int[Array, " length"], geometry: Geometry
    ) -> Float[Array, "length width"] | None:
        """The vectors added to the token embeddings."""
        return None

    def rotate(
        self,
        vectors: Float[Array, "batch length head feature"],
        positions: Int[Array, " length"],
        geometry: Geometry,
    ) -> Float[Array, "batch length head feature"]:
        """Queries or keys, transformed by their positions."""
        return vectors

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        """The parameters of `bias`: one set for each layer."""
        return {}

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "#batch #head #query #key"] | None:
        """The term added to the attention logits. It may read the queries but not the keys."""
        return None


class NoEncoding(Encoding):
    """No position encoding (NoPE): only the causal mask carries order."""

    name = "none"
