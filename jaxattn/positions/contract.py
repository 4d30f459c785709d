"""The contract that every position encoding keeps."""

from dataclasses import dataclass

from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxattn.positions.relations import Pairs, Relation
from jaxattn.settings import Component


@dataclass(frozen=True)
class Geometry:
    """The static sizes of a model and its task, which every method of an `Encoding` is given.

    Attributes:
        width: The width of the residual stream.
        heads: The number of attention heads in a layer.
        query_key_width: The number of features in each head's queries and keys.
        length: The length of the training examples, whatever the length of the present input.
        relation: The task's positional relation function, if it has one.
        held_out_length: The length of the evaluation examples, which learned tables must cover too.
            It may be 0 if they are no longer than the training examples.
        causal: Whether a query sees only the positions up to its own. If not, an encoding is also
            asked about keys that follow their query.
    """

    width: int
    heads: int
    query_key_width: int
    length: int
    relation: Relation | None = None
    held_out_length: int = 0
    causal: bool = True

    @property
    def longest(self) -> int:
        """The length of the longest training or evaluation example."""
        return max(self.length, self.held_out_length)


class Encoding(Component):
    """A way to tell attention about positions. Subclass it to make your own.

    Position can enter the model by three routes, `embed`, `rotate` and `bias`. Override any of
    them; by default each does nothing. For the query q at position i and the key k at position j:

        input = token embedding + embed(position)
        logit = rotate(q, i) . rotate(k, j) / sqrt(query_key_width) + bias(q, i, j)

    The annotated fields of the subclass are its settings. One that is declared `Traced[float]` is a
    JAX scalar in these methods, so that all its values share one compilation. The positional and
    symbolic scores are exact for any encoding whose `rotate` is linear in the vectors.

    Example:
        This encoding lowers each logit in proportion to the distance of its key.

        >>> import numpy as np
        >>> from jaxattn import Encoding, Geometry, Traced
        >>> from jaxattn.positions import Pairs
        >>> class Recency(Encoding):
        ...     slope: Traced[float] = 0.5
        ...
        ...     def bias(self, params, queries, pairs, geometry):
        ...         return self.slope * (pairs.key - pairs.query)[:, None]
        >>> geometry = Geometry(width=8, heads=1, query_key_width=8, length=3)
        >>> pairs = Pairs.of(np.arange(3), np.arange(3))
        >>> bias = Recency().bias({}, np.zeros((1, 3, 1, 8)), pairs, geometry)
        >>> bias[0, 0, -1].tolist()  # For the last query.
        [-1.0, -0.5, 0.0]
    """

    default_name = "rope"

    def init_embedding(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        """Make the parameters of `embed`. The whole model has one set.

        Args:
            key: A JAX random key.
            geometry: The sizes of the model and its task.

        Returns:
            Non-empty float32 arrays, under names without dots or slashes. By default there are
            none.
        """
        return {}

    def embed(
        self, params: dict[str, Array], positions: Int[Array, " length"], geometry: Geometry
    ) -> Float[Array, "length width"] | None:
        """Compute the vectors that are added to the token embeddings.

        Args:
            params: The present values of the parameters from `init_embedding`.
            positions: The position of each token, counted from 0.
            geometry: The sizes of the model and its task.

        Returns:
            A vector for each position, or None to add nothing.
        """
        return None

    def rotate(
        self,
        vectors: Float[Array, "batch length head feature"],
        positions: Int[Array, " length"],
        geometry: Geometry,
    ) -> Float[Array, "batch length head feature"]:
        """Transform queries or keys by their positions, before their dot product is taken.

        Args:
            vectors: The queries or the keys.
            positions: The position of each of them along the length axis.
            geometry: The sizes of the model and its task.

        Returns:
            An array of the same shape. By default it is `vectors` itself.
        """
        return vectors

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        """Make the parameters of `bias`. Each layer has a set of its own.

        Args:
            key: A JAX random key.
            geometry: The sizes of the model and its task.

        Returns:
            Non-empty float32 arrays, under names without dots or slashes. By default there are
            none.
        """
        return {}

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "#batch #head #query #key"] | None:
        """Compute the term that is added to the attention logits.

        It may depend on the queries, but not on the keys.

        Args:
            params: The present values of this layer's parameters from `init_bias`.
            queries: The query vectors, after `rotate`.
            pairs: The positions of the queries and the keys, and the examples' scales.
            geometry: The sizes of the model and its task.

        Returns:
            An array with the axes (batch, head, query, key), any of which may have size 1 to be
            broadcast, or None to add nothing.
        """
        return None


class NoEncoding(Encoding):
    """No position encoding (NoPE), so that only the causal mask tells the model about order."""

    name = "none"
