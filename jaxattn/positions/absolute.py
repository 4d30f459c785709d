"""Absolute position embeddings."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.positions.contract import Encoding, Geometry
from jaxattn.settings import Traced


class APE(Encoding):
    """Absolute position embeddings: a learned vector for each position, added to the input.

    Attributes:
        max_length: The number of positions in the table; a longer input is an error. If it is not
            set, the table covers the longest training or evaluation example.
    """

    name = "ape"
    max_length: PositiveInt | None = None

    def init_embedding(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        rows = self.max_length or geometry.longest
        return {"table": jax.random.normal(key, (rows, geometry.width))}

    def embed(
        self, params: dict[str, Array], positions: Int[Array, " length"], geometry: Geometry
    ) -> Float[Array, "length width"]:
        require_rows(len(params["table"]), len(positions))
        return params["table"][positions]


class Sinusoidal(Encoding):
    """A fixed vector of sines and cosines for each position, added to the input.

    This is the encoding of Vaswani et al. (arXiv 1706.03762).

    Attributes:
        base: Sets the frequencies: features 2k and 2k + 1 are the sine and the cosine of
            `position * base ** (-2k / width)`.
    """

    name = "sinusoidal"
    base: Traced[PositiveFloat] = 10_000.0

    def embed(
        self, params: dict[str, Array], positions: Int[Array, " length"], geometry: Geometry
    ) -> Float[Array, "length width"]:
        features = jnp.arange(geometry.width)
        frequencies = self.base ** (-2 * (features // 2) / geometry.width)
        radians = jnp.outer(positions, frequencies)
        return jnp.where(features[None] % 2, jnp.cos(radians), jnp.sin(radians))


def require_rows(rows: int, length: int) -> None:
    """Refuse an input that is longer than a learned table.

    JAX would clamp the indices that are out of range, and the output would pass for a result.
    """
    if length > rows:
        raise InputError(
            f"The input has {length} positions but the learned position table has {rows}. "
            f"Train with model.position.max_length={length} or more."
        )
