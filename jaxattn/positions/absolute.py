"""Absolute position embeddings."""

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.positions.contract import Encoding, Geometry


class APE(Encoding):
    """A learned vector for each position, added to the input.

    Attributes:
        max_length: Rows in the table. By default, the training length.
    """

    name = "ape"
    max_length: PositiveInt | None = None

    def init_embedding(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        rows = self.max_length or geometry.length
        return {"table": jax.random.normal(key, (rows, geometry.width))}

    def embed(
        self, params: dict[str, Array], positions: Int[Array, " length"], geometry: Geometry
    ) -> Float[Array, "length width"]:
        require_rows(len(params["table"]), len(positions))
        return params["table"][positions]


def require_rows(rows: int, length: int) -> None:
    """JAX clamps an index that is out of range, which would pass for a result."""
    if length > rows:
        raise InputError(
            f"The input has {length} positions but the learned position table has {rows}. "
            f"Train with model.position.max_length={length} or more."
        )
